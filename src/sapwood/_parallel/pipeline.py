"""Runs forests, which are microbatches, through this rank's pipeline stages of a model.

Without pipeline parallelism, the whole model is one stage. What a stage hands to the next is called its carry.

`torch.distributed.pipelining` fixes every shape at its first step, and forests differ in size. Here each rank splits
a step into the same forests, so it knows the size of what it will receive.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from sapwood._kernels.compiling import Compiler
from sapwood._models.causal_lm import CausalLM, ModelInputs
from sapwood._models.files.sources import TensorSource
from sapwood._models.nn.fusion import adapters_cast_once
from sapwood._models.nn.qat import rounded_once
from sapwood._models.spec import ModelSpec
from sapwood._parallel.mesh import Mesh
from sapwood._parallel.messages import Message, Messages
from sapwood._parallel.parallelize import ParallelModel, parallelize
from sapwood._parallel.schedules import Action, ticks_of
from sapwood._parallel.stages import stages_of
from sapwood._plan.plan import Plan

RunLastStage = Callable[[CausalLM, ModelInputs], Tensor | None]  # in training, it returns the loss


@dataclass(frozen=True)
class Pipeline:
    """This rank's stages of a model, with their weights."""

    mesh: Mesh
    stages: dict[int, ParallelModel]  # by their number in the whole pipeline
    first_trained: int  # the stage where the backward pass ends

    @classmethod
    def build(cls, spec: ModelSpec, weights: TensorSource, plan: Plan, mesh: Mesh, compiler: Compiler) -> "Pipeline":
        """Builds this rank's stages and loads their weights. Every rank calls it."""
        num_stages = mesh.layout.stages
        parts = stages_of(spec.meta_model.flops(), num_stages, plan.usual_length)
        stages = {}
        trained_stages = []
        for number in mesh.local_stages:
            stages[number] = parallelize(spec, weights, plan, mesh, compiler, parts[number])
            if any(weight.requires_grad for weight in stages[number].model.parameters()):
                trained_stages.append(number)

        first_trained = 0
        if num_stages > 1:
            first_trained_here = min(trained_stages, default=num_stages)
            first_trained = min(mesh.world.all_gather_object(first_trained_here))
        return cls(mesh, stages, first_trained)

    @property
    def models(self) -> list[CausalLM]:
        """The model of each of this rank's stages."""
        return [stage.model for stage in self.stages.values()]

    def run(
        self, forests: Sequence[ModelInputs], run_last_stage: RunLastStage, teacher: "Pipeline | None" = None
    ) -> None:
        """Runs each forest's forward pass, and its backward pass too if gradients are enabled.

        `run_last_stage` is called in place of the last stage's model. A `teacher`'s stages run each forest beside
        this pipeline's.
        """
        with self.rounded_once(), ExitStack() as stack:
            for model, sharding in self.stages.values():
                stack.enter_context(adapters_cast_once(model, model.execution.dtype))
                stack.enter_context(sharding.weights_unchanged())
            self._run_schedule(forests, run_last_stage, teacher)

    @contextmanager
    def rounded_once(self) -> Iterator[None]:
        """Has all the passes within it share one rounding of the weights, under `qat`. They must not change in it."""
        with ExitStack() as stack:
            for model in self.models:
                stack.enter_context(rounded_once(model, model.blocks, model.execution))
            yield

    def _run_schedule(
        self, forests: Sequence[ModelInputs], run_last_stage: RunLastStage, teacher: "Pipeline | None"
    ) -> None:
        layout = self.mesh.layout
        trains = torch.is_grad_enabled()
        runner = _ActionRunner(self, forests, run_last_stage, teacher)
        messages = Messages(self.mesh)
        # A tick holds the actions that all ranks run side by side.
        for tick in ticks_of(layout.pipeline, layout.interleave, len(forests), trains):
            outgoing = []
            for action in tick:
                if action.stage in self.stages:
                    messages.wait_for(action)
                    outgoing += runner.backward(action) if action.is_backward else runner.forward(action)
            messages.end_tick(outgoing, runner.incoming_after(tick))
        messages.finish()
        self.release(before=self.first_trained if trains else None)

    def release(self, before: int | None = None) -> None:
        """Frees the weights that FSDP gathered for a forward pass that no backward pass follows.

        It does so in the stages that come `before` that one, or by default in all.
        """
        for number, stage in self.stages.items():
            if before is None or number < before:
                stage.sharding.release()


def _next_action(action: Action) -> Action:
    """Returns the action that takes this one's result: the same pass of the same forest, one stage further."""
    direction = -1 if action.is_backward else 1
    return action._replace(stage=action.stage + direction)


class _ActionRunner:
    """Runs this rank's forward and backward passes in one run, and keeps what each forest needs between the two."""

    def __init__(
        self, pipeline: Pipeline, forests: Sequence[ModelInputs], run_last_stage: RunLastStage, teacher: Pipeline | None
    ) -> None:
        self._pipeline = pipeline
        self._forests = forests
        self._run_last_stage = run_last_stage
        self._teacher = teacher
        self._last_stage = pipeline.mesh.layout.stages - 1
        self._first_trained = pipeline.first_trained if torch.is_grad_enabled() else self._last_stage + 1
        # The keys of these three are (stage, forest).
        self._inputs: dict[tuple[int, int], ModelInputs] = {}
        self._outputs: dict[tuple[int, int], list[Tensor]] = {}
        self._output_gradients: dict[tuple[int, int], list[Tensor]] = {}
        self._prepared_inputs = cache(self._prepare_inputs)

    def _prepare_inputs(self, forest: int) -> ModelInputs:
        """Returns a forest's inputs, together with the teacher's if there is one."""
        inputs = self._forests[forest]
        if self._teacher is None:
            return inputs
        return replace(inputs, for_teacher=self._teacher.models[0].prepare_inputs(inputs.forest))

    def incoming_after(self, tick: list[Action]) -> dict[Hashable, Message]:
        """Allocates buffers for what this tick's actions send here. Returns them by the action that will use them."""
        incoming: dict[Hashable, Message] = {}
        for action in map(_next_action, tick):
            if action.stage not in self._pipeline.stages:
                continue
            if action.is_backward:
                incoming[action] = self._gradient_buffers(action.stage, action.forest)
            else:
                incoming[action] = self._input_buffers(action.stage, action.forest)
        return incoming

    def _gradient_buffers(self, stage: int, forest: int) -> Message:
        """Allocates room for the gradients of a stage's outputs, which the next stage sends back."""
        outputs = self._outputs.get((stage, forest), [])
        gradients = [torch.empty_like(output, memory_format=torch.contiguous_format) for output in outputs]
        self._output_gradients[stage, forest] = gradients
        return Message(stage + 1, gradients)

    def _input_buffers(self, stage: int, forest: int) -> Message:
        """Allocates room for the carry of the stage before, and for the teacher's."""
        inputs = self._prepared_inputs(forest)
        carry = self._pipeline.stages[stage].model.empty_carry(inputs)
        inputs = replace(inputs, received=carry)
        tensors = [tensor.requires_grad_(stage > self._first_trained) for tensor in carry.tensors]
        if self._teacher and inputs.for_teacher:
            teacher_carry = self._teacher.stages[stage].model.empty_carry(inputs.for_teacher)
            inputs = replace(inputs, for_teacher=replace(inputs.for_teacher, received=teacher_carry))
            tensors += teacher_carry.tensors
        self._inputs[stage, forest] = inputs
        return Message(stage - 1, tensors)

    def forward(self, action: Action) -> list[Message]:
        """Runs one forest forward through one stage, and returns what must be sent to the next stage."""
        stage = action.stage
        key = (stage, action.forest)
        model = self._pipeline.stages[stage].model
        inputs = self._inputs.pop(key, None)
        if inputs is None:  # the first stage receives nothing
            inputs = self._prepared_inputs(action.forest)

        if stage == self._last_stage:
            outputs = [self._run_last_stage(model, inputs)]
            messages = []
        else:
            outputs = model(inputs).tensors
            messages = [Message(stage + 1, outputs + self._run_teacher(stage, inputs))]
        if stage >= self._first_trained:
            self._inputs[key] = replace(inputs, for_teacher=None)
            self._outputs[key] = [output for output in outputs if output is not None]
        return messages

    @torch.no_grad()
    def _run_teacher(self, stage: int, inputs: ModelInputs) -> list[Tensor]:
        """Returns the carry of the teacher's stage, or an empty list if there is no teacher."""
        if not self._teacher:
            return []
        return self._teacher.stages[stage].model(inputs.for_teacher).tensors

    def backward(self, action: Action) -> list[Message]:
        """Runs one forest backward through one stage, and returns what must be sent to the stage before."""
        stage = action.stage
        key = (stage, action.forest)
        if stage < self._first_trained:
            return []
        is_last_forest = action.forest == len(self._forests) - 1
        self._pipeline.stages[stage].sharding.before_backward(is_last=is_last_forest)
        outputs = self._outputs.pop(key)
        received = self._inputs.pop(key).received

        if stage == self._last_stage:
            outputs[0].backward()
        else:
            pairs = [
                (output, gradient)
                for output, gradient in zip(outputs, self._output_gradients.pop(key), strict=True)
                if output.requires_grad
            ]
            torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])

        if received is None or stage == self._first_trained:
            return []
        gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in received.tensors]
        return [Message(stage - 1, gradients)]
