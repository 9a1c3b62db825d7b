"""Makes up the lengths of a run's rows, for a plan whose data isn't read.

A sequence is as long as it may be. A node is one of its tokens that is left after equal prefixes are merged.
"""

from dataclasses import replace

from sapwood._config.schema import Config
from sapwood._data.prepare import rules_for
from sapwood._planner.step_sizes import StepSize, StepSizes
from sapwood._planner.workload import Assumption, Workload
from sapwood._setup.method import Method

USUAL_PROMPT_TOKENS = 256  # where no setting says how long a prompt is
_MAX_LENGTH = "data.max_length"


def assumed_rows(config: Config, method: Method, context: int) -> Workload:
    """Returns the workload of the rows that a method reads, with nothing sampled. `context` is the model's."""
    rules = rules_for(config.data, context, 0)
    length = rules.window
    prompt = length // 2
    reply = length - prompt
    halves = (Assumption("prompt", prompt, _MAX_LENGTH), Assumption("reply", reply, _MAX_LENGTH))

    if config.samples_to_train:
        assumption = _prompt_to_sample_from(config, length, min(rules.max_length, context))
        return replace(_equal_rows(config, assumption.tokens), assumed=(assumption,))
    if method.kind.takes_pairs:
        nodes = prompt + 2 * reply if config.batch.share_prefixes else 2 * length
        targets = 2 if method.name == "reward" else 2 * reply
        return replace(
            _equal_rows(config, 2 * length, nodes),
            sequences=2,
            attended=length + prompt * reply / nodes if config.batch.share_prefixes else length,
            usual_predicting=targets / nodes,
            assumed=halves,
        )
    rows = _equal_rows(config, length)
    if method.kind.takes_labels:
        return replace(rows, usual_predicting=reply / length, assumed=halves)
    predicting = 1 / length if method.name == "classify" else 1
    return replace(rows, usual_predicting=predicting, assumed=(Assumption("example", length, _MAX_LENGTH),))


def _prompt_to_sample_from(config: Config, window: int, max_length: int) -> Assumption:
    """Returns the length of a row's prompt. Before a single reply, it is what that leaves of a sequence's `window`."""
    usual = min(USUAL_PROMPT_TOKENS, max_length // 2)
    if config.grpo and config.grpo.has_turns:
        return Assumption("prompt", usual, "data.train")
    return Assumption("prompt", max(window - config.training_max_new_tokens, usual), _MAX_LENGTH)


def _equal_rows(config: Config, tokens: int, nodes: int | None = None) -> Workload:
    """Returns the workload of rows that each have these tokens and nodes, and share nothing with each other."""
    nodes = nodes or tokens
    examples = config.batch.examples or 1
    if config.batch.tokens:
        examples = -(-config.batch.tokens // tokens)
    return Workload(
        longest=tokens,
        sizes=StepSizes([StepSize(examples, examples * nodes, nodes)]),
        examples=examples,
        mean_length=tokens,
        attended=nodes,
        steps=config.steps,
        computed=nodes / tokens,
        computed_alone=nodes / tokens,
    )
