"""Generates a model's answers to a few of a run's examples, before and after training, for the run's report."""

import base64
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from sapwood._console import progress
from sapwood._data.examples import Example
from sapwood._data.images import as_png, picture_of
from sapwood._data.prepare import Datasets
from sapwood._data.records import Message
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.originals import originals
from sapwood._errors import Refused
from sapwood._evaluation.labels import are_labels, label_results
from sapwood._evaluation.questions import generate_answers, questions_in
from sapwood._image import Image, images_in
from sapwood._inference.constraints import Constraint, Constraints
from sapwood._inference.generator import Generator, open_engine
from sapwood._inference.replies import Request
from sapwood._kernels.sampling import Distribution
from sapwood._models.files.sources import TensorSource
from sapwood._models.weights.initial_weights import initial_weights
from sapwood._report.seen import Answer
from sapwood._results.weights import check_base, full_weights, trained_weights
from sapwood._runs.run import Run
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.inference import InferenceSetup
from sapwood._setup.model_setup import ModelSetup

_MAX_ANSWER_TOKENS = 64
_OPENING_TOKENS = 32  # of plain text, which the model continues
_MAX_LABELLED_EXAMPLES = 512
_THUMBNAIL_PIXELS = 256


def answers_before_and_after(
    setup: ModelSetup, data: Datasets, run: Run, num_answers: int
) -> tuple[list[Answer], str, dict[str, Any] | None]:
    """Generates greedy replies to `num_answers` examples, with the run's initial weights and with its trained ones.

    Returns them, a caption that says how they were made, and the results by label if the expected replies are labels.
    """
    config = setup.config
    if data.task.has_head:
        raise Refused("a scoring head gives no replies. `sapwood eval` has its results.")
    check_base(setup, run)
    trained, step = trained_weights(setup, run, None)
    device = "auto" if run.record().finished else "cpu"  # a run that may still be going keeps its device to itself
    inference = InferenceSetup.here(setup.files, device)
    free_bytes = psutil.virtual_memory().available
    if inference.hardware.kind in ("cuda", "xpu"):
        free_on_device = torch.accelerator.get_memory_info()[0]
        free_bytes = min(free_bytes, 2 * free_on_device)
    if 2.5 * inference.weight_bytes > free_bytes:
        raise Refused("the model is too large for the memory that is free.")

    first_training_set = data.train[0][1]
    dataset = next(iter(data.evals.values()), first_training_set)
    examples = next(dataset.in_order(num_answers, num_answers))
    contexts, expected_replies = zip(*map(_context_and_reply, examples), strict=True)
    images = [images_in(np.array(context), example.images) for context, example in zip(contexts, examples, strict=True)]
    asked_limit = _MAX_ANSWER_TOKENS if config.eval.max_new_tokens == "auto" else config.eval.max_new_tokens
    room_to_reply = max(setup.files.base.context - max(map(len, contexts)), 1)
    max_new_tokens = min(asked_limit, room_to_reply)
    generation = GenerationSetup(setup.files, data.whole)

    requests = []
    for example, context, context_images in zip(examples, contexts, images, strict=True):
        constraint = _constraint_of(example, context, dataset, generation.constraints)
        requests.append(constraint.applied_to(Request(context, max_new_tokens, 0, context_images)))

    def load_greedy_generator(weights: TensorSource) -> Generator:
        plan = inference.sampling(max_bytes=free_bytes // 8)
        generator = generation.generator(open_engine(inference.load(weights), plan))
        greedy_params = replace(generator.params, distribution=Distribution(), samples=1, gives_probabilities=False)
        return replace(generator, params=greedy_params)

    def generate_texts(generator: Generator) -> list[str]:
        return [generator.params.stop_criteria.text(reply.tokens) for reply in generator.replies(requests)]

    # The first model has no name, so that it can be freed before the second loads.
    texts_before = generate_texts(load_greedy_generator(initial_weights(inference.spec, config.init, config.seed)))
    trained_generator = load_greedy_generator(full_weights(setup, trained))
    texts_after = generate_texts(trained_generator)

    tokenizer = setup.files.template.tokenizer
    end_of_turn = setup.files.template.end_of_turn
    answers = []
    for index, (before, after) in enumerate(zip(texts_before, texts_after, strict=True)):
        answer = Answer(
            prompt=tokenizer.abridged(tokenizer.decode(contexts[index])),
            expected=tokenizer.decode(expected_replies[index]).removesuffix(end_of_turn),
            before=before,
            after=after,
            images=[_thumbnail_url(image) for image in images[index]],
            messages=prompt_messages(dataset, examples[index]),
        )
        answers.append(answer)
    source = "held-out" if data.evals else "training"
    caption = f"Greedy, on {source} examples, at steps 0 and {step:,}, to {max_new_tokens} tokens."
    return answers, caption, _results_by_label(data, config.eval.limit, generation, trained_generator)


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
    token_ids, _ = example.sequences()[0]
    tokens = token_ids.tolist()
    if not example.targets:  # a prompt alone
        return tokens, []
    if last_turn := example.last_reply():
        return last_turn
    opening = min(_OPENING_TOKENS, len(tokens) // 2)
    return tokens[:opening], tokens[opening : opening + _MAX_ANSWER_TOKENS]


def _thumbnail_url(image: Image) -> str:
    """Returns a small copy of the image, as a data URL."""
    picture = picture_of(image)
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    encoded = base64.b64encode(as_png(picture)).decode()
    return f"data:image/png;base64,{encoded}"


def _results_by_label(
    data: Datasets, limit: int | None, generation: GenerationSetup, generator: Generator
) -> dict[str, Any] | None:
    """Returns the results by label on the first evaluation set, or None if there is none or it has no labels."""
    if not data.evals:
        return None
    limit = min(limit or _MAX_LABELLED_EXAMPLES, _MAX_LABELLED_EXAMPLES)
    reader = generation.reader
    dataset = next(iter(data.evals.values()))
    questions = questions_in(dataset, limit, reader, generation.constraints, with_rows=True)
    if not questions:
        return None
    if not generator.choices and not are_labels([question.expected for question in questions]):
        return None

    max_new_tokens = generation.max_new_tokens_for(questions, only_matches=True)
    with progress("Answering", len(questions)) as show:
        answers = list(generate_answers(questions, generator, reader, max_new_tokens, show))
    return label_results(answers, reader.stop_criteria.tokenizer.decode) | {"examples": len(answers)}
