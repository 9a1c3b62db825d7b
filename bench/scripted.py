"""Makes Sapwood and TRL play the same episodes. Both still decode every token, from logits that favour the script's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

Episode = Sequence[list[int]]  # the tokens of each of the model's turns
Script = Sequence[Sequence[Episode]]  # each step's episodes, by prompt and then by sample

_LEAD = 40.0  # over the next logit, which leaves other tokens no chance, and their probabilities no slow denormals


def _favour(logits: Tensor, turns: Sequence[list[int]], positions: Sequence[int]) -> Tensor:
    """Makes each row of logits: [rows, vocab_size] give its turn's token at its position, or that turn's last."""
    tokens = [turn[min(position, len(turn) - 1)] for turn, position in zip(turns, positions, strict=True)]
    return logits.scatter_(1, torch.tensor(tokens)[:, None], logits.amax(1, keepdim=True) + _LEAD)


@contextmanager
def sapwood_following(script: Script, group_size: int) -> Iterator[None]:
    """Has the runs within the block follow a script. They must not shuffle their rows."""
    from sapwood._inference.drawing import TokenSampler
    from sapwood._rl.episodes import Policy

    row_for = Policy.row_for
    draw = TokenSampler.draw
    turns_by_row = {}

    def noting_the_turn(policy, question, sample, turn):
        row = row_for(policy, question, sample, turn)
        turns_by_row[row] = script[policy.step - 1][question.number * group_size + sample][turn]
        return row

    def draw_scripted(sampler, logits):
        turns = [turns_by_row[sequence.request.row] for sequence in sampler._sequences]
        return draw(sampler, _favour(logits, turns, (sampler._positions + len(sampler._steps)).tolist()))

    with mock.patch.object(Policy, "row_for", noting_the_turn), mock.patch.object(TokenSampler, "draw", draw_scripted):
        yield


def make_trl_follow(script: Script, model: torch.nn.Module) -> None:
    """Has a GRPOTrainer's model follow a script. TRL generates one turn at a time, for the episodes that go on."""
    generate = model.generate
    batches = (
        [episode[turn] for episode in episodes if turn < len(episode)]
        for episodes in script
        for turn in range(max(map(len, episodes)))
    )

    def generate_scripted(input_ids, **keywords):
        turns = next(batches)

        def processor(ids_so_far, logits):
            return _favour(logits, turns, [ids_so_far.shape[1] - input_ids.shape[1]] * len(turns))

        return generate(input_ids=input_ids, logits_processor=[processor], **keywords)

    model.generate = generate_scripted
