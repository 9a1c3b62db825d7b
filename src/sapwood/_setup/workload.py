"""Describes a run's steps for the planner: its rows, and all that its method samples, scores and adds to them.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens.
"""

import math
from dataclasses import replace

from sapwood._config.schema import Config
from sapwood._data.batching.batches import StoredBatches
from sapwood._data.prepare import Datasets, rules_for
from sapwood._evaluation.questions import QuestionSet
from sapwood._objectives.retain import CHATS_PER_STEP
from sapwood._planner.sampling import SamplingLoad
from sapwood._planner.step_sizes import StepSize, StepSizes
from sapwood._planner.workload import Assumption, ImageLoad, Passes, SampledStep, Workload
from sapwood._setup.assumed_rows import USUAL_PROMPT_TOKENS, assumed_rows
from sapwood._setup.method import Method, chat_writer_for
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.step_sizes import scan_steps
from sapwood._training.chat_writer import ChatWriter

_MAX_NEW_TOKENS = "sampling.max_new_tokens"
_MANY_STEPS = 10_000  # in a run of unknown length
# For a model whose tokenizer isn't at hand: the most tokens in a general chat, and in its reply.
_GENERAL_CHAT_TOKENS = 128
_GENERAL_REPLY_TOKENS = 48


def workload_without_data(files: ModelFiles, method: Method) -> Workload:
    """Returns the workload of a config whose data isn't read. Its `assumed` has the lengths that stand in for it."""
    config = files.config
    context = files.base.context
    workload = assumed_rows(config, method, context)
    if config.samples_to_train:
        workload = _with_samples(workload, config, context, eval_sizes=[])
    workload = _with_passes(workload, config, method, new_rows=1)
    if not config.retain:
        return workload
    if files.lacks_tokenizer and config.init == "pretrained":
        return _with_retain(workload, _GENERAL_CHAT_TOKENS, _GENERAL_REPLY_TOKENS)
    writer = chat_writer_for(files)
    assert writer
    return _with_retain(workload, writer.longest, writer.max_reply_tokens)


def workload_of(
    files: ModelFiles,
    method: Method,
    data: Datasets,
    batches: StoredBatches,
    questions: dict[str, QuestionSet],
    writer: ChatWriter | None,
) -> Workload:
    """Returns the workload of a run's batches, with the samples that it trains on or the replies that it scores."""
    config = files.config
    workload = _stored_workload(config, data, batches)
    if config.samples_to_train:
        eval_sizes = [min(len(dataset), config.eval.limit or len(dataset)) for dataset in data.evals.values()]
        workload = _with_samples(workload, config, files.base.context, eval_sizes)
    else:
        workload = replace(workload, sampling=_scoring_load(questions, config.sampling.samples))
    new_rows = min(sum(map(len, data.whole)) / batches.end, 1)
    workload = _with_passes(workload, config, method, new_rows)
    if writer and config.retain:
        return _with_retain(workload, writer.longest, writer.max_reply_tokens)
    return workload


def _with_passes(workload: Workload, config: Config, method: Method, new_rows: float) -> Workload:
    """Returns a workload with the passes that its method makes besides one update.

    `new_rows` is the fraction of the run's examples that it hasn't met before.
    """
    needs = method.needs
    passes = Passes(frozen=int(needs.frozen_copy or bool(needs.teacher)))
    scored_steps = 0  # how many steps' examples may be scored in one batch
    if needs.reference_scores:  # which are found once for each row, many rows at a time
        passes = passes._replace(policy=new_rows)
        scored_steps = workload.steps or _MANY_STEPS
    elif method.kind.takes_labels:
        # KTO's baseline gives each prompt another row's reply. The frozen copy takes both replies in one batch.
        second_replies = workload.usual_predicting if config.batch.share_prefixes else 1
        passes = passes._replace(policy=1, frozen=1 + second_replies)
        scored_steps = 2
    elif config.grpo and config.grpo.iterations > 1:  # the samples' log-probs are found before the first update
        passes = passes._replace(updates=config.grpo.iterations, policy=1)

    scored = workload.scored
    if scored_steps:
        evaluated = scored or StepSize(0, 0, 0)
        scored = StepSize(
            examples=max(evaluated.examples, scored_steps * int(workload.sizes.examples.max())),
            nodes=max(evaluated.nodes, scored_steps * int(workload.sizes.nodes.max())),
            largest=max(evaluated.largest, workload.longest_trained),
        )
    return replace(workload, passes=passes, scored=scored, logit_copies=method.kind.logit_copies)


def _with_retain(workload: Workload, chat_length: int, reply_length: int) -> Workload:
    """Returns a workload whose steps also have the general chats of `retain`, as if each reached its limit."""
    chat_tokens = CHATS_PER_STEP * chat_length
    examples = workload.examples + CHATS_PER_STEP
    tokens = workload.usual_tokens + chat_tokens
    usual_nodes = workload.usual_tokens * workload.computed
    predicting = usual_nodes * workload.usual_predicting + CHATS_PER_STEP * reply_length
    return replace(
        workload,
        longest=max(workload.longest, chat_length),
        sizes=StepSizes([*workload.sizes.sizes, StepSize(CHATS_PER_STEP, chat_tokens, chat_length)]),
        added_forests=1,
        examples=examples,
        mean_length=tokens / examples,
        computed=(usual_nodes + chat_tokens) / tokens,
        usual_predicting=predicting / (usual_nodes + chat_tokens),
    )


def _stored_workload(config: Config, data: Datasets, batches: StoredBatches) -> Workload:
    """Returns the workload of the examples as they are stored, with nothing sampled."""
    batch = config.batch
    train_sets = data.whole
    all_sets = (*train_sets, *data.evals.values())
    train_tokens = sum(dataset.totals.tokens for dataset in train_sets)
    mean_length = train_tokens / sum(map(len, train_sets))
    examples_per_step: float = batch.examples or 1
    if batch.tokens:
        examples_per_step = batch.tokens / mean_length

    unseen_length = data.stream.longest if data.stream else 0
    scanned = scan_steps(batches, config, unseen_length)
    return Workload(
        longest=max(unseen_length, *(dataset.totals.longest for dataset in all_sets)),
        sizes=StepSizes(scanned.sizes),
        examples=examples_per_step,
        mean_length=mean_length,
        attended=scanned.usual.attended,
        steps=batches.total,
        sequences=train_sets[0].totals.sequences_together,
        computed=scanned.usual.computed,
        computed_alone=scanned.usual.computed_alone,
        images=ImageLoad(
            share=sum(dataset.images.tokens for dataset in train_sets) / train_tokens,
            largest=max(dataset.images.largest for dataset in all_sets),
        ),
        usual_predicting=scanned.usual.predicting,
        scored=_evaluated(data, config.eval.limit),
    )


def _evaluated(data: Datasets, limit: int | None) -> StepSize | None:
    """Returns a bound on the size of any evaluation set, or None if there are none."""
    if not data.evals:
        return None
    totals = [dataset.totals for dataset in data.evals.values()]
    examples = max(min(total.examples, limit or total.examples) for total in totals)
    tokens = max(min(total.tokens, examples * total.largest) for total in totals)
    return StepSize(examples, tokens, max(total.longest for total in totals))


def _with_samples(prompts: Workload, config: Config, context: int, eval_sizes: list[int]) -> Workload:
    """Returns the workload of training on samples for these prompts, as if every episode reached its limit."""
    grpo = config.grpo
    samples = grpo.group_size if grpo else 1
    has_turns = bool(grpo and grpo.has_turns)
    max_length = min(rules_for(config.data, context, 0).max_length, context)
    room = max_length - (prompts.longest if has_turns else prompts.usual_length)
    added_prompt, new_tokens, assumed = _episode_lengths(config, max(room, 1))
    unshared = added_prompt + new_tokens  # what an episode adds to its row's prompt
    episodes = math.ceil(prompts.examples) * samples
    length = prompts.mean_length + unshared
    longest = min(prompts.longest + unshared, max_length)
    prompt_copies = 1 if config.batch.share_prefixes else samples

    def with_episodes(size: StepSize) -> StepSize:
        nodes = size.nodes * prompt_copies + size.examples * samples * unshared
        largest = min(size.largest + unshared, max_length)
        return StepSize(size.examples * samples, nodes, largest, slack=nodes)  # replies may end at any length

    prompt_tokens = prompts.computed * prompts.usual_tokens + episodes * added_prompt
    draws = 2 if grpo and grpo.refill else 1
    sampled_step: SampledStep | None = SampledStep(episodes, prompt_tokens, new_tokens, draws)
    local_episodes = episodes
    if grpo and grpo.server:  # the devices sample only for evaluations
        sampled_step = None
        local_episodes = samples
    replies = max([local_episodes, *eval_sizes])
    distinct_prompts = replies if added_prompt else max([local_episodes // samples, *eval_sizes])
    load = SamplingLoad(
        replies,
        prompts.longest + added_prompt,
        new_tokens,
        is_open_ended=has_turns,
        has_turns=has_turns,
        records_experts=config.replays_experts,
        group_size=replies // distinct_prompts,
        max_length=max_length if grpo and grpo.has_own_episodes else longest,
    )
    # An episode's own nodes also attend to its row's prompt, of which it has only a share.
    prompt_nodes = prompts.computed * prompts.mean_length * prompt_copies / samples
    attended = prompt_nodes * prompts.attended + unshared * (2 * prompts.mean_length + unshared)
    return replace(
        prompts,
        longest=longest,
        sizes=StepSizes(map(with_episodes, prompts.sizes.sizes)),
        scored=with_episodes(prompts.scored) if prompts.scored and not grpo else None,  # GRPO evaluates by rewards
        examples=episodes,
        mean_length=min(length, max_length),
        attended=attended / (prompt_nodes + unshared),
        computed=(prompt_nodes + unshared) / length,
        usual_predicting=new_tokens / (prompt_nodes + unshared),
        sampling=load if sampled_step or eval_sizes else None,
        sampled_step=sampled_step,
        assumed=prompts.assumed + assumed,
    )


def _episode_lengths(config: Config, room: int) -> tuple[int, int, tuple[Assumption, ...]]:
    """Returns the tokens that an episode adds to its row's prompt, those that follow, and both as assumptions.

    Together they are at most `room`. Tools' results count towards an episode's `max_new_tokens`, but an agent has that
    many for each reply.
    """
    grpo = config.grpo
    limit = config.training_max_new_tokens
    added_prompt = 0
    name = "reply"
    setting = _MAX_NEW_TOKENS
    assumed = []
    if grpo and grpo.has_turns:
        name = "turns and results"
    if grpo and grpo.has_own_episodes:  # planning runs none of that code
        added_prompt = min(USUAL_PROMPT_TOKENS, room // 2)
        source = "the agent's prompt" if grpo.agent else "what reset adds"
        assumed.append(Assumption(source, added_prompt, ""))
    if grpo and grpo.agent:
        limit *= grpo.max_turns
        setting = f"{_MAX_NEW_TOKENS} x grpo.max_turns"
    if limit > room - added_prompt:
        limit = room - added_prompt
        setting = "data.max_length"
    return added_prompt, limit, (*assumed, Assumption(name, limit, setting))


def _scoring_load(sets: dict[str, QuestionSet], samples: int) -> SamplingLoad | None:
    """Returns the most sampling that answering one of these evaluation sets takes, or None if there are none."""
    if not sets:
        return None
    longest = max(len(question.context) for question_set in sets.values() for question in question_set.questions)
    replies = max(len(question_set.questions) for question_set in sets.values()) * samples
    max_new_tokens = max(question_set.max_new_tokens for question_set in sets.values())
    return SamplingLoad(replies, longest, max_new_tokens, group_size=samples)
