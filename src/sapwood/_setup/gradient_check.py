"""Takes one step of a run both as it is planned and with a plain reference, and compares the two for `verify`.

The plain reference is a slow and simple computation of the same loss and gradient, on one rank.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain

import numpy as np

from sapwood._console import say
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._errors import SapwoodError, UsersCodeFailed, first_line
from sapwood._hashing import seed_of
from sapwood._image import Image
from sapwood._inference.generator import Generator
from sapwood._inference.replies import Request, SamplingParams, StopCriteria
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.sources import ChainedSource, InMemorySource, RandomInit, TensorSource, shapes_of
from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._models.spec import ModelSpec
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._objectives.base import Context, Objective
from sapwood._objectives.reference_scores import ReferenceScores
from sapwood._objectives.retain import CHATS_PER_STEP, METRIC, Retain
from sapwood._parallel.mesh import Mesh
from sapwood._plan.plan import Plan
from sapwood._planner.hardware import host_memory
from sapwood._rl.episodes import Limits, SingleReplies
from sapwood._rl.replay import with_settled_experts
from sapwood._rl.rollouts import Rollouts
from sapwood._runtime.world import World
from sapwood._setup.checked_episodes import episodes_to_check
from sapwood._setup.frozen import FrozenModel
from sapwood._setup.general_chats import write_chats
from sapwood._setup.ranks import Result
from sapwood._setup.run_setup import RunSetup
from sapwood._training.runner import ModelRunner
from sapwood._training.sampled import Sampler
from sapwood._verify.agreement import (
    TOLERANCES,
    Agreement,
    Gradient,
    InnerProducts,
    compare,
    judge,
    tolerance_for,
    widened,
)
from sapwood._verify.cut_down import cut_down
from sapwood._verify.plain import JitteredSource, PlainModel
from sapwood._verify.plain_fp8 import compare_fp8_matmuls

_MAX_BATCH_TOKENS = 8192
_PROMPTS_SAMPLED = 4
_TOKENS_SAMPLED = 8
_LOG_PROB_TOLERANCE = 1e-3
_MAX_PARAMETERS = 1.5e9
_BYTES_PER_PARAMETER = 48  # two models with their gradients, and room to work


class GradientCheck:
    """Compares a run's loss, gradient and sampling with references, on its first batch.

    Every rank runs Sapwood's side. The first rank also runs the plain reference, once.
    """

    def __init__(self, setup: RunSetup, mesh: Mesh) -> None:
        """Takes the run's first batch, and as much of its models as the reference has room for."""
        self._setup = setup
        self._mesh = mesh
        self.batch = _shortened(next(iter(setup.batches())))
        seed = setup.config.seed
        self._spec, self._weights = _model_to_check(setup.model.spec, setup.model.initial_weights, seed, mesh.world)
        self._teacher: FrozenModel | None = None
        if setup.frozen and setup.frozen.is_teacher:
            spec, weights = _model_to_check(setup.frozen.spec, setup.frozen.initial_weights, seed, mesh.world)
            self._teacher = replace(setup.frozen, spec=spec, initial_weights=lambda: weights)
        self._expected = Gradient(math.nan, {})  # the first call of `step` fills it in, on the first rank
        self._retain: Retain | None = None
        self._episodes_error = 0.0

    @property
    def is_cut_down(self) -> bool:
        """Whether a smaller model of the same architecture stands in for the run's."""
        return self._spec is not self._setup.model.spec

    def _runner(self, plan: Plan) -> ModelRunner:
        return ModelRunner(self._spec, self._weights, plan, self._mesh, self._setup.config.seed)

    def _objective(self, runner: ModelRunner) -> Objective:
        """Returns the run's objective, with the model as its own reference."""
        method = self._setup.method
        frozen = self._teacher.load(runner.plan, self._mesh) if self._teacher else runner
        scores = None
        if method.needs.reference_scores:
            scores = ReferenceScores()
            scores.add(self.batch.examples, runner.score(Batch.for_evaluation(self.batch.examples)))
        max_new_tokens = self._setup.config.training_max_new_tokens
        return method.objective(Context(runner, frozen, scores, max_new_tokens, self._retain))

    def write_general_chats(self, plan: Plan) -> None:
        """Has the model write a few chats for `retain`.

        Their probabilities are put in reverse order, since a model's KL from itself has no gradient.
        """
        config = self._setup.config
        (chats,) = write_chats(self._setup, self._spec, self._runner(plan), [range(2 * CHATS_PER_STEP)])
        if not chats:
            raise SapwoodError("retain can't be verified, since the model wrote no general chats.")
        reversed_chats = [replace(chat, top_probs=chat.top_probs[:, ::-1]) for chat in chats]
        self._retain = Retain(reversed_chats, config.retain, config.seed)

    @property
    def _images(self) -> list[Image]:
        return [image for example in self.batch.examples for image in example.images]

    def take_samples(self, plan: Plan) -> None:
        """Replaces the batch of prompts with a few short samples from the model.

        No reward is called: the objective makes rewards up.
        """
        config = self._setup.config
        if config.grpo and config.grpo.has_turns:
            try:
                self._play_episodes(in_fp32(plan))
                return
            except UsersCodeFailed as failure:
                if not self.is_cut_down:
                    raise
                say(f"The cut-down model can't play, so it is checked on single replies. {first_line(failure)}")
        generation = self._setup.generation
        assert generation
        params = replace(generation.params, distribution=Distribution(config.training_temperature))
        params = replace(params, samples=config.grpo.group_size if config.grpo else 1, tempers_log_probs=True)
        params = replace(params, gives_experts=config.replays_experts)
        context = self._setup.model.files.base.context
        runner = self._runner(plan)
        max_new_tokens = min(config.training_max_new_tokens, 2 * _TOKENS_SAMPLED)
        rollouts = Rollouts(
            {},
            None,
            SingleReplies(generation.reader, Limits(max_new_tokens, context)),
            generation.reader,
            generation.constraints,
        )
        sampler = Sampler(
            runner, rollouts, lambda engine, _: Generator(engine, params, context), config.training_temperature
        )
        prompts = replace(self.batch, examples=self.batch.examples[:_PROMPTS_SAMPLED])
        self.batch = sampler.sample(prompts).batch

    def _play_episodes(self, plan: Plan) -> None:
        """Replaces the batch of prompts with real episodes, and notes how far their log-probs are from training's."""
        runner = self._runner(plan)
        self.batch = episodes_to_check(self._setup, runner, self.batch)
        trained = runner.target_log_probs(replace(self.batch, is_training=False))
        errors = np.sort(np.abs(trained - self.batch.extras["sampled"]))
        self._episodes_error = float(errors[-_TOKENS_SAMPLED:].mean())  # the worst, which a long episode would dilute

    def step(self, plan: Plan) -> Agreement:
        """Takes a step under a plan, and returns how well its loss and gradient agree with the plain reference's."""
        gc.collect()  # frees an earlier step's model
        world = self._mesh.world
        runner = self._runner(plan)
        objective = self._objective(runner)
        batch = objective.move_off_start(self.batch)
        result = runner.forward_backward(objective, objective.prepare(batch))

        weights = WEIGHT_FORMATS[plan.weight_format].as_trained_on(self._spec.meta_model, self._weights)
        plain_gradient = partial(self._plain_gradient, objective, batch, runner.dropout_seed(batch))
        if world.rank == 0 and not self._expected.tensors:
            self._expected = plain_gradient(weights)
        # An MTP layer has run too, and must have left the model's own gradient as it is.
        own_weights = {name: weight for name, weight in runner.weights.items() if name not in runner.mtp_weights}
        products = compare(own_weights, result.loss_scale, self._expected.tensors, self._mesh)

        def judge_step() -> Agreement:
            # A loss whose terms cancel is compared at the size of those terms.
            offset = math.copysign(objective.loss_offset, self._expected.loss)
            loss = result.metrics["loss"] + offset
            if self._retain:
                loss += self._retain.weight * result.metrics[METRIC]
            expected_loss = self._expected.loss + offset
            tolerance = tolerance_for(plan.precision, bool(self._spec.meta_model.idle_parameters()))
            agreement = judge(products, tolerance, loss, expected_loss)
            if agreement.ok or plan.precision != "fp32":
                return agreement
            # Some models magnify rounding, so allow for how far the reference moves when its weights' last bits do.
            tolerance = widened(tolerance, self._expected, plain_gradient(JitteredSource(weights)))
            return judge(products, tolerance, loss, expected_loss)

        return world.run_on_rank0(judge_step)

    def sampling(self, plan: Plan) -> Result:
        """Samples a few tokens, and compares the log-probs that the sampler gives them with the training pass's."""
        gc.collect()
        files = self._setup.model.files
        world = self._mesh.world
        runner = self._runner(plan)
        prompts = [_prompt_of(example) for example in self.batch.examples[:_PROMPTS_SAMPLED]]
        requests = [Request(prompt, _TOKENS_SAMPLED, row, self._images) for row, prompt in enumerate(prompts)]
        params = SamplingParams(StopCriteria(files.template.tokenizer), Distribution(temperature=1), samples=2)
        params = replace(params, gives_experts=self._setup.config.replays_experts)
        with runner.sampling() as engine:
            local_replies = Generator(engine, params, files.base.context).replies(requests)
        rank0_replies = world.all_gather_object(local_replies)[0]
        replies = [reply for reply in rank0_replies if reply.tokens]

        examples = [
            Example.of_turn(requests[reply.request].prompt, reply.tokens, images=self._images) for reply in replies
        ]
        examples = with_settled_experts(examples, [reply.experts for reply in replies])
        scores = runner.score(Batch.for_evaluation(examples))
        errors = [
            abs(sum(reply.log_probs) - score) / len(reply.tokens) for reply, score in zip(replies, scores, strict=True)
        ]
        error = float(np.nan_to_num(np.max([*errors, self._episodes_error]), nan=1e30))
        return {"ok": error <= _LOG_PROB_TOLERANCE, "log_prob_error": error, "tolerance": _LOG_PROB_TOLERANCE}

    def _plain_gradient(self, objective: Objective, batch: Batch, seed: int | None, weights: TensorSource) -> Gradient:
        """Returns the plain reference's loss and gradient for a batch. `seed` is the dropout seed."""
        teacher = None
        if self._teacher:
            teacher = PlainModel(self._teacher.spec, self._teacher.initial_weights(), images=self._images)
        model = PlainModel(self._spec, weights, seed, self._images, teacher, self._setup.config.qat)
        losses = objective.plain_losses(model, batch)
        if self._retain:
            losses = chain(losses, self._retain.plain_losses(model, batch.step))
        return Gradient(*model.gradient(losses, batch.targets))

    def fp8_matmuls(self, plan: Plan) -> Agreement:
        """Returns how well the FP8 matmuls agree with plain ones in the same format. The first rank runs them."""

        def check() -> Agreement:
            device = self._mesh.world.device
            outputs = compare_fp8_matmuls(self._spec, self._weights, plan.precision, device, plan.fp8_experts)
            products = {name: InnerProducts.of(actual, expected) for name, actual, expected in outputs}
            return judge(products, TOLERANCES["same format"])

        return self._mesh.world.run_on_rank0(check)


def in_fp32(plan: Plan) -> Plan:
    """Returns the plan in fp32, and so without the fused kernels, which have no fp32."""
    attention = "tiled" if plan.attention == "flash" else plan.attention
    return replace(plan, precision="fp32", trained_dtype="fp32", attention=attention, fused_recurrence=False)


def _model_to_check(
    spec: ModelSpec, load_weights: Callable[[], TensorSource], seed: int, world: World
) -> tuple[ModelSpec, TensorSource]:
    """Returns the spec and the weights of the model, or of as much of it as the reference has room for.

    Its adapters are moved away from their initial values.
    """
    max_parameters = world.run_on_rank0(lambda: min(_MAX_PARAMETERS, host_memory() / _BYTES_PER_PARAMETER))
    small = cut_down(spec.base, max_parameters)
    if small:
        spec = replace(spec, base=small.base, mtp=False)
        description = f"{small.layers} layers"
        if small.divisor > 1:
            description += f", {small.divisor} times narrower"
        if not small.keeps_weights:
            description += " and with random weights"
        say(f"The model is too large for the reference, so this is its architecture cut down to {description}.")

    needs_random_weights = small and not small.keeps_weights
    weights = initial_weights(spec, "random", seed) if needs_random_weights else world.rank0_first(load_weights)
    return spec, ChainedSource(_random_lora_b(shapes_of(spec.meta_model), seed), weights)


def _shortened(batch: Batch) -> Batch:
    """Returns the batch sorted by length, and only its shorter examples if it is large, since the reference is slow."""
    examples = sorted(batch.examples, key=len)
    running_tokens = accumulate(map(len, examples))
    num_fitting = sum(tokens <= _MAX_BATCH_TOKENS for tokens in running_tokens)
    return replace(batch, examples=examples[: max(num_fitting, 1)])


def _prompt_of(example: Example) -> list[int]:
    """Returns an example's last sequence up to its first target, or else up to its last token."""
    tokens, is_target = example.sequences()[-1]
    prompt_length = is_target.argmax() or len(tokens) - 1
    prompt: list[int] = tokens[:prompt_length].tolist()
    return prompt


def _random_lora_b(shapes: dict[str, tuple[int, ...]], seed: int) -> TensorSource:
    """Returns random values for LoRA's B matrices. They start at zero, where a broken backward pass would pass."""
    renamed_shapes = {name.replace("lora_B", "moved"): shape for name, shape in shapes.items()}
    random_weights = RandomInit(renamed_shapes, seed_of(seed), 0.01)
    tensors = {name: random_weights.read(name.replace("lora_B", "moved")) for name in shapes if "lora_B" in name}
    return InMemorySource(tensors)
