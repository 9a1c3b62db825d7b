"""Replies that are restricted to a list of choices: the choices' tokens, and the draw from among them."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from sapwood._config.data import Columns
from sapwood._config.sampling import MAX_CHOICES
from sapwood._data.chat.template import Template
from sapwood._data.records import BadRow
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.encode import Encoder, Rules
from sapwood._errors import Refused
from sapwood._inference.replies import Choices, Reply, ReplyReader, Request, SamplingParams
from sapwood._kernels.sampling import RowDistributions, plain_sample

_CACHED_CHOICES = 2**14


class ChoiceEncoder:
    """Tokenizes choices as the replies that they would be in training. It remembers those that rows repeat."""

    def __init__(self, template: Template, rules: Rules) -> None:
        self._template = template
        self._rules = rules
        self._known: Choices = {}

    def encode(self, texts: Sequence[str]) -> Choices:
        """Returns each text with its tokens. Raises `BadRow` if one of them can't be a reply."""
        if len(self._known) > _CACHED_CHOICES:
            self._known.clear()
        if new_texts := [text for text in texts if text not in self._known]:
            self._known |= self._tokenize(new_texts)
        return {text: self._known[text] for text in texts}

    def _tokenize(self, texts: list[str]) -> Choices:
        encoder = Encoder(self._template, Columns(prompt="prompt", response="reply"), self._rules)
        numbered_rows = ((index, {"prompt": "?", "reply": text}) for index, text in enumerate(texts))
        examples = list(encoder.examples(numbered_rows))
        if first_bad := encoder.findings.first_bad:
            cause, bad_rows = next(iter(first_bad.items()))
            index, _ = bad_rows[0]
            raise BadRow(f'"{texts[index][:60]}" can\'t be a reply: {cause}')

        choices = {}
        for example in examples:
            turn = example.last_reply()
            assert turn
            _, choices[texts[example.line]] = turn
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
