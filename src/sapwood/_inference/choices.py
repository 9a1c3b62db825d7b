"""Replies that are restricted to a list of choices: the choices' tokens, and the draw from among them."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from sapwood._config.data import Columns
from sapwood._config.sampling import MAX_CHOICES
from sapwood._data.chat.template import Template
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.encode import Encoder, Rules
from sapwood._errors import Refused
from sapwood._inference.replies import Choices, Reply, ReplyReader, Request, SamplingParams
from sapwood._kernels.sampling import RowDistributions, plain_sample


def listed_choices(texts: Sequence[str], template: Template, rules: Rules) -> Choices:
    """Tokenizes the texts of `sampling.choices` as replies. Raises `Refused` if one of them can't be a reply."""
    encoder = Encoder(template, Columns(prompt="prompt", response="reply"), rules)
    numbered_rows = ((index, {"prompt": "?", "reply": text}) for index, text in enumerate(texts))
    examples = list(encoder.examples(numbered_rows))
    if first_bad := encoder.findings.first_bad:
        cause, bad_rows = next(iter(first_bad.items()))
        index, _ = bad_rows[0]
        raise Refused(f'sampling.choices has "{texts[index][:60]}", which can\'t be a reply: {cause}.')

    choices = {}
    for example in examples:
        if turn := example.last_reply():
            _, reply_tokens = turn
            choices[texts[example.line]] = reply_tokens
    return choices


def answers_in(datasets: Iterable[TokenDataset], reader: ReplyReader) -> Choices:
    """Returns the distinct answers in the training data, sorted, as the choices for `sampling.choices=auto`.

    An answer that was tokenized in several ways gets the commonest of them.
    """
    counts = Counter[tuple[int, ...]]()
    for dataset in datasets:
        for examples in dataset.in_order(4096):
            turns = (example.last_reply() for example in examples)
            counts.update(tuple(turn[1]) for turn in turns if turn)
            if len(counts) > MAX_CHOICES:
                raise Refused(f"sampling.choices=auto is for labels, and data.train has over {MAX_CHOICES:,} answers.")
    if not counts:
        raise Refused("sampling.choices=auto takes the answers in data.train, and plain text has none.")

    # The commonest tokenization comes last, and so overwrites the others.
    choices = {reader.answer(tokens): list(tokens) for tokens, _ in reversed(counts.most_common())}
    return dict(sorted(choices.items()))


def sample_choices(
    request: Request, params: SamplingParams, replies: list[Reply], log_probs: list[list[float]]
) -> None:
    """Fills in a request's replies by sampling from its choices, given the log-prob of each token of each choice.

    The choices' probabilities under the model are rescaled to a sum of one, and the samples are drawn from those.
    """
    assert request.choices
    texts = list(request.choices)
    totals = torch.tensor([[sum(per_token) for per_token in log_probs]], dtype=torch.float32)  # [1, choices]
    seeds = torch.tensor([params.seed_for(request, reply.sample) for reply in replies])
    distributions = RowDistributions.of([params.distribution] * len(replies), totals.device)
    picks = plain_sample(totals.expand(len(replies), -1), seeds, torch.zeros_like(seeds), distributions).tokens
    for reply, pick in zip(replies, picks.tolist(), strict=True):
        finish_with_choice(reply, request, texts[pick], log_probs[pick])
        if params.gives_probabilities:
            reply.probabilities = dict(zip(texts, totals[0].double().softmax(0).tolist(), strict=True))


def finish_with_choice(reply: Reply, request: Request, text: str, log_probs: list[float]) -> None:
    """Makes a reply the choice that has this text."""
    assert request.choices
    reply.choice = text
    reply.tokens = list(request.choices[text])
    reply.log_probs = log_probs
    reply.is_done = True
