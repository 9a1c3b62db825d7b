"""Proves an export: it answers held-out rows in its own engine, and is compared with the run that it came from.

Both answer greedily and without constraints, which no export carries. Only the built-in scorers are used.
"""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import numpy as np

from sapwood._config.load import load
from sapwood._config.sampling import Eval, Sampling
from sapwood._config.schema import Config
from sapwood._config.scorers import BUILT_IN
from sapwood._console import progress
from sapwood._data.batching.batches import Batch
from sapwood._data.examples import Example
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.originals import all_originals
from sapwood._errors import Refused, SapwoodError, Stopped, first_line
from sapwood._evaluation.comparison import compare
from sapwood._evaluation.outcomes import SetResult, measures_of
from sapwood._evaluation.outside import OutsideModel
from sapwood._evaluation.proof import Proof, find_faults, with_loss_margin
from sapwood._evaluation.questions import Answer, Question, RowNamer, generate_answers
from sapwood._evaluation.reply_outcomes import losses_by_row, outcomes_of
from sapwood._evaluation.scorers import Scorers
from sapwood._export.gguf.server import llama_server, why_no_server
from sapwood._export.transformers_model import TransformersModel
from sapwood._models.execution import DTYPES
from sapwood._results.asking_outside import ask_outside
from sapwood._results.exporting import export_if_needed
from sapwood._results.weights import Step
from sapwood._rl.episodes import Limits, SingleReplies
from sapwood._rl.rollouts import Rollouts
from sapwood._runs.run import Run
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.held_out import evaluation_sets
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_files import ModelFiles, Recorded

_DEFAULT_ROWS = 256  # of each set, unless `eval.limit` is set
_CONTINUED_TOKENS = 64  # plain text is proven on how the model continues the opening of each window


class Prover:
    """The run's side of a proof: its questions, answers and losses, with which any number of exports are compared."""

    def __init__(
        self, config: Config, run: Path, step: Step, format: str, quantize: str | None, trusts_code: bool
    ) -> None:
        """Runs the run's own model. Raises `Refused`, with a cause that follows a colon, if there can be no proof."""
        _check_provable(config, format, quantize, trusts_code)
        self._format = format
        config = _config_for_proof(config, run)
        self._scorers = Scorers(config.eval.scorers)
        with export_if_needed(config, run, step) as exported:
            self._files = ModelFiles.of_result(config, run, exported, Recorded.of(Run(run).record()))
            self._generation = GenerationSetup(self._files)
            self._inference = InferenceSetup.here(self._files)
            self._dtype = DTYPES[self._inference.precision]
            datasets, _ = evaluation_sets(self._files, config, run, exported)
            questions = [question for dataset in datasets.values() for question in self._questions_in(dataset)]
            self._questions = [replace(question, number=number) for number, question in enumerate(questions)]
            if not self._questions:
                raise Refused("none of the held-out rows is text alone with a reply to give.")
            self._max_new_tokens = self._limit_of_replies()
            self._answers, losses = self._run_own_model()
        gc.collect()
        self._result = self._result_of(self._answers, losses)

    def prove(self, exported: Path) -> Proof:
        """Runs an exported file or folder, and returns how it compares with the run."""
        try:
            with self._engine_for(exported) as model:
                responses = ask_outside(
                    model,
                    self._questions,
                    self._files,
                    self._generation,
                    self._max_new_tokens,
                    shares_tokens=True,
                    relies_on_defaults=True,
                )
        except Stopped:
            raise
        except SapwoodError as failure:
            return Proof(why_not=first_line(failure))

        result = self._result_of([response.answer for response in responses], [response.loss for response in responses])
        comparison = compare(result, self._result)
        return Proof(
            engine=model.engine,
            rows=result[""].examples,
            replies=len(responses),
            agreement=comparison["agreement"],
            scores={key: measure.mean for key, measure in measures_of(result).items()},
            run_scores={key: measure.mean for key, measure in measures_of(self._result).items()},
            differences=with_loss_margin(comparison["differences"]),
            faults=list(find_faults(self._answers, responses, self._files.template.tokenizer)),
        )

    @contextmanager
    def _engine_for(self, exported: Path) -> Iterator[OutsideModel]:
        if self._format == "gguf":
            longest = max(len(question.context) + len(question.expected_tokens) for question in self._questions)
            with llama_server(exported, longest + self._max_new_tokens) as model:
                yield model
        else:
            runs_code = self._files.config.trust_remote_code
            yield TransformersModel(exported, self._inference.hardware.kind, self._dtype, runs_code)

    def _questions_in(self, dataset: TokenDataset) -> list[Question]:
        """Returns the questions of a set that have no images."""
        generation = self._generation
        limit = self._files.config.eval.limit
        examples = list(chain.from_iterable(dataset.in_order(_DEFAULT_ROWS, limit)))
        rows = list(map(RowNamer(), examples))
        if self._files.task.kind == "prompts":
            tools = json.loads(self._files.task.tools) if self._files.task.tools else None
            rollouts = Rollouts(
                all_originals([dataset]),
                None,
                SingleReplies(generation.reader, Limits(0, 0)),
                generation.reader,
                generation.constraints,
                tools,
            )
            questions = [replace(question, row=rows[question.number]) for question in rollouts.questions(examples)]
        else:
            questions = generation.questions(dataset, with_rows=True)
            texts = [(row, example) for row, example in zip(rows, examples, strict=True) if not example.last_reply()]
            questions += [replace(_continuation_of(example), row=row) for row, example in texts]
        return [question for question in questions if not question.images]

    def _limit_of_replies(self) -> int:
        if self._files.task.kind == "prompts":
            return self._files.config.training_max_new_tokens
        return self._generation.max_new_tokens_for(self._questions, self._generation.only_matches(self._questions))

    def _run_own_model(self) -> tuple[list[Answer], list[float]]:
        """Returns the run's answers, and its loss on each expected reply. Where none is expected, its own stands in."""
        runner = self._inference.runner()
        with runner.sampling(self._inference.sampling()) as engine, progress("Answering", len(self._questions)) as show:
            generator = self._generation.generator(engine)
            reader = self._generation.reader
            answers = list(generate_answers(self._questions, generator, reader, self._max_new_tokens, show))
        self._questions = [
            replace(answer.question, expected_tokens=answer.question.expected_tokens or answer.tokens)
            for answer in answers
        ]
        turns = [
            Example.of_turn(question.context.tolist(), list(question.expected_tokens)) for question in self._questions
        ]
        return answers, (-runner.score(Batch.for_evaluation(turns))).tolist()

    def _result_of(self, answers: Sequence[Answer], losses: Sequence[float | None]) -> dict[str, SetResult]:
        """Returns one side's results, as a single set."""
        outcomes = outcomes_of(answers, self._scorers.scores(answers), self._files.template.tokenizer)
        rows = len({question.row for question in self._questions})
        return {"": SetResult(rows, outcomes, losses_by_row(self._questions, losses))}


def _check_provable(config: Config, format: str, quantize: str | None, trusts_code: bool) -> None:
    if config.head:
        raise Refused("a scoring head gives no replies. Compare it with `sapwood eval RUN --against FOLDER`.")
    if config.grpo and config.grpo.has_own_episodes:
        raise Refused(
            "its environment or agent makes its prompts, and a proof plays no episodes. "
            "`sapwood eval RUN --against FOLDER` plays them with a model's folder."
        )
    if config.data.eval is None:
        raise Refused("the run has no held-out rows. Name some, as in data.eval=test.jsonl")
    if config.data.transform and not trusts_code:
        raise Refused("its rows go through data.transform. Allow that with --trust-code.")
    if format == "gguf" and (cause := why_no_server()):
        raise Refused(cause)
    if format == "hf" and quantize and not find_spec("compressed_tensors"):
        raise Refused("transformers needs an extra to load it: pip install 'sapwood[quantize]'")


def _config_for_proof(config: Config, run: Path) -> Config:
    """Returns the config with which the run's own result answers for a proof."""
    named = [*config.eval.scorers.values(), *(config.grpo.scorers.values() if config.grpo else ())]
    metrics = {name for name in named if name in BUILT_IN and name != "tool_call"}  # which every proof has
    limit = config.eval.limit or _DEFAULT_ROWS
    sampling = config.sampling
    changes = {
        "model": str(run),
        "export": load([run]).export,
        "eval": Eval(limit=limit, max_new_tokens=config.eval.max_new_tokens, metrics=tuple(sorted(metrics))),
        "sampling": Sampling(max_new_tokens=sampling.max_new_tokens, stop=sampling.stop, batch=sampling.batch),
    }
    if config.distill and not config.distill.on_policy:
        changes["distill"] = None
    return config.model_copy(update=changes)


def _continuation_of(example: Example) -> Question:
    """Returns the question of how a window of plain text goes on from its opening. Only its loss is scored."""
    opening, rest = example.opening(_CONTINUED_TOKENS)
    return Question(0, example.file, example.line, np.array(opening), "", len(rest), expected_tokens=rest)
