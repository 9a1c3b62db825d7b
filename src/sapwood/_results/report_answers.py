"""Runs a model before and after training, for the run's report: on held-out rows, and on a few prompts to show."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from sapwood._config.scorers import BUILT_IN
from sapwood._data.examples import Example
from sapwood._data.images import as_png, picture_of
from sapwood._data.prepare import Datasets
from sapwood._data.records import Message
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.originals import originals
from sapwood._errors import Refused
from sapwood._evaluation.comparison import kept_results, with_comparison
from sapwood._evaluation.labels import are_labels
from sapwood._evaluation.outcomes import Evaluation, summarize
from sapwood._evaluation.scorers import Scorers
from sapwood._image import Image, images_in
from sapwood._inference.constraints import Constraint, Constraints
from sapwood._inference.replies import Request
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.sources import TensorSource
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._report.seen import Answer, ReportedRun
from sapwood._results.evaluate_replies import ReplyEvaluation
from sapwood._results.weights import check_base, full_weights, trained_weights
from sapwood._runs.run import Run
from sapwood._setup.contenders import BASE
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_setup import ModelSetup

_MAX_ANSWER_TOKENS = 64
# How many examples of each evaluation set are compared, where the answers are labels and where they aren't.
_MAX_LABELLED_EXAMPLES = 512
_MAX_OTHER_EXAMPLES = 128
_THUMBNAIL_PIXELS = 256
_ABOUT_EPISODES = (
    "None can be shown: the run's own code makes its prompts, and a report plays no episodes. Those of training are "
    "under Samples. `sapwood eval RUN --against base --predictions FILE` plays the held-out ones with both models."
)


class _Outputs(NamedTuple):
    """What one set of weights gave."""

    shown: list[str]  # the replies to the examples that are shown
    general: list[str]  # the replies to the general chats
    evaluation: Evaluation | None


def with_answers(
    reported: ReportedRun,
    setup: ModelSetup,
    data: Datasets,
    run: Run,
    num_answers: int,
    general_contexts: Sequence[list[int]],
) -> ReportedRun:
    """Adds to a run's report its greedy replies before and after training, and its results on held-out rows.

    `general_contexts` are the prompts of the general chats in `reported.moved`.
    """
    config = setup.config
    if data.task.has_head:
        raise Refused("a scoring head gives no replies. `sapwood eval` has its results.")
    if data.task.reads_whole_rows and not general_contexts:
        return replace(reported, about_answers=_ABOUT_EPISODES)
    check_base(setup, run)
    trained, step = trained_weights(setup, run, None)
    device = "auto" if run.record().finished else "cpu"  # a run that may still be going keeps its device to itself
    inference = InferenceSetup.here(setup.files, device)
    free_bytes = _free_bytes(inference)

    dataset = next(iter(data.evals.values()), data.train[0][1])
    examples = [] if data.task.reads_whole_rows else next(dataset.in_order(num_answers, num_answers))
    generation = GenerationSetup(setup.files, data.whole)
    requests = _requests_for(examples, dataset, setup, generation.constraints)
    general_requests = [Request(context, _MAX_ANSWER_TOKENS) for context in general_contexts]
    held_out, scores_replies = _held_out_evaluation(setup, data)

    def run_model(weights: TensorSource, is_evaluated: bool) -> _Outputs:
        runner = inference.runner(weights)
        likelihoods = held_out.likelihoods(runner) if held_out and is_evaluated else None
        evaluation = Evaluation(summarize(likelihoods), likelihoods) if likelihoods else None
        with runner.sampling(inference.sampling(max_bytes=free_bytes // 8)) as engine:
            generator = generation.generator(engine)
            greedy = replace(generator.params, distribution=Distribution(), samples=1, gives_probabilities=False)
            generator = replace(generator, params=greedy)
            # Both kinds are decoded together, but the run's choices don't apply to general chats.
            own_requests = [request._replace(choices=request.choices or generator.choices) for request in requests]
            replies = replace(generator, choices=None).replies(own_requests + general_requests)
            if held_out and likelihoods and scores_replies:
                evaluation = held_out.with_replies(likelihoods, generator)
        texts = [greedy.stop_criteria.text(reply.tokens) for reply in replies]
        return _Outputs(texts[: len(requests)], texts[len(requests) :], evaluation)

    before = run_model(initial_weights(inference.spec, config.init, config.seed), not reported.comparison)
    after = run_model(full_weights(setup, trained), is_evaluated=True)

    answers = [
        _shown_answer(example, request, dataset, setup, before.shown[index], after.shown[index])
        for index, (example, request) in enumerate(zip(examples, requests, strict=True))
    ]
    moved = [
        replace(answer, before=before.general[index], after=after.general[index])
        for index, answer in enumerate(reported.moved)
    ]
    caption = _ABOUT_EPISODES
    if requests:
        source = "held-out" if data.evals else "training"
        caption = f"Greedy, on {source} examples, at steps 0 and {step:,}, to {requests[0].max_new_tokens} tokens."
    reported = replace(reported, answers=answers, about_answers=caption, moved=moved, labels=_labels(after.evaluation))
    if before.evaluation and after.evaluation:
        comparison = kept_results(with_comparison(after.evaluation, before.evaluation, BASE))
        reported = replace(reported, comparison={"step": step} | comparison)
    return reported


def _free_bytes(inference: InferenceSetup) -> int:
    """Returns the memory that is free, and refuses a model that it has no room for."""
    free_bytes = psutil.virtual_memory().available
    if inference.hardware.kind in ("cuda", "xpu"):
        free_on_device = torch.accelerator.get_memory_info()[0]
        free_bytes = min(free_bytes, 2 * free_on_device)
    if 2.5 * inference.weight_bytes > free_bytes:
        raise Refused("the model is too large for the memory that is free.")
    return int(free_bytes)


def _requests_for(
    examples: Sequence[Example], dataset: TokenDataset, setup: ModelSetup, constraints: Constraints
) -> list[Request]:
    """Returns the request for each example that is shown."""
    contexts = [_context_and_reply(example)[0] for example in examples]
    asked_limit = setup.config.eval.max_new_tokens
    room_to_reply = max(setup.files.base.context - max(map(len, contexts), default=0), 1)
    max_new_tokens = min(_MAX_ANSWER_TOKENS if asked_limit == "auto" else asked_limit, room_to_reply)
    requests = []
    for example, context in zip(examples, contexts, strict=True):
        request = Request(context, max_new_tokens, 0, images_in(np.array(context), example.images))
        requests.append(_constraint_of(example, context, dataset, constraints).applied_to(request))
    return requests


def _shown_answer(
    example: Example, request: Request, dataset: TokenDataset, setup: ModelSetup, before: str, after: str
) -> Answer:
    template = setup.files.template
    _, expected = _context_and_reply(example)
    return Answer(
        prompt=template.tokenizer.abridged(template.tokenizer.decode(request.prompt)),
        expected=template.tokenizer.decode(expected).removesuffix(template.end_of_turn),
        before=before,
        after=after,
        images=[_thumbnail_url(image) for image in request.images],
        messages=prompt_messages(dataset, example),
    )


def _held_out_evaluation(setup: ModelSetup, data: Datasets) -> tuple[ReplyEvaluation | None, bool]:
    """Returns the evaluation on a bounded part of the held-out rows, and whether replies are worth generating for it.

    They are if the answers are labels or tool calls, or if the run names built-in scorers. A report runs no other.
    """
    if not data.evals or data.task.kind != "replies":
        return None, False
    settings = setup.config.eval
    scorers = {title: name for title, name in settings.scorers.items() if name in BUILT_IN}

    def evaluation_of(max_examples: int) -> ReplyEvaluation:
        changes = {"limit": min(settings.limit or max_examples, max_examples), "best": "loss", "metrics": (*scorers,)}
        files = setup.files.with_config(setup.config.model_copy(update={"eval": settings.model_copy(update=changes)}))
        return ReplyEvaluation(files, data.evals, Scorers(scorers), with_rows=True)

    evaluation = evaluation_of(_MAX_LABELLED_EXAMPLES)
    questions = [question for questions in evaluation.questions.values() for question in questions]
    if questions and (setup.config.sampling.choices or are_labels([question.expected for question in questions])):
        return evaluation, True
    expects_calls = any(question.expected_calls for question in questions)
    return evaluation_of(_MAX_OTHER_EXAMPLES), expects_calls or bool(scorers)


def _labels(evaluation: Evaluation | None) -> dict[str, Any] | None:
    """Returns the results by label on the first evaluation set, with its number of replies, if it has labels."""
    if not evaluation or "sets" not in evaluation.scores:
        return None
    name, result = next(iter(evaluation.sets.items()))
    labels = evaluation.scores["sets"][name]["labels"]
    return labels | {"examples": len(result.outcomes)} if labels else None


def prompt_messages(dataset: TokenDataset, example: Example) -> list[Message]:
    """Returns the messages that come before an example's last reply. Plain text has none."""
    if example.targets and not example.last_reply():
        return []
    place = (example.file, example.line, example.row_digest)
    return originals(dataset, [place])[0].messages


def _constraint_of(example: Example, context: list[int], dataset: TokenDataset, constraints: Constraints) -> Constraint:
    """Returns what restricts the reply to an example. Plain text has no row to read that from."""
    is_plain_text = example.targets and not example.last_reply()
    row = {}
    if constraints.reads_rows and not is_plain_text:
        (original,) = originals(dataset, [(example.file, example.line, example.row_digest)])
        row = original.columns
    return constraints.for_example(context, not is_plain_text, row, example.file, example.line)


def _context_and_reply(example: Example) -> tuple[list[int], list[int]]:
    """Returns the tokens that the model is given, and those expected of it. Plain text is cut after its opening."""
    if not example.targets:  # a prompt alone
        tokens, _ = example.sequences()[0]
        return tokens.tolist(), []
    return example.last_reply() or example.opening(_MAX_ANSWER_TOKENS)


def _thumbnail_url(image: Image) -> str:
    """Returns a small copy of the image, as a data URL."""
    picture = picture_of(image)
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    encoded = base64.b64encode(as_png(picture)).decode()
    return f"data:image/png;base64,{encoded}"
