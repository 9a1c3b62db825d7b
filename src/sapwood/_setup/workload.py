"""Measures a run's steps for the planner, from the lengths of the examples that each will really have.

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
from sapwood._planner.workload import ImageLoad, SampledStep, Workload
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.step_sizes import scan_steps

_ASSUMED_PROMPT_TOKENS = 256  # where `reset` or an agent makes the prompt, which planning doesn't run


def workload_without_data(files: ModelFiles) -> Workload:
    """Returns the workload of a config whose data isn't read, in which every example is as long as it may be."""
    config = files.config
    length = rules_for(config.data, files.base.context, 0).window
    examples = config.batch.examples or 1
    if config.batch.tokens:
        examples = -(-config.batch.tokens // length)
    return Workload.of_full_rows(length, examples, config.steps)


def workload_of(
    files: ModelFiles, data: Datasets, batches: StoredBatches, questions: dict[str, QuestionSet], logit_copies: int
) -> Workload:
    """Returns the workload of a run's batches, with the samples that it trains on or the replies that it scores."""
    config = files.config
    workload = _stored_workload(config, data, batches)
    if config.samples_to_train:
        workload = _with_samples(workload, config, data, files.base.context)
    else:
        workload = replace(workload, sampling=_scoring_load(questions, config.sampling.samples))
    return replace(workload, logit_copies=logit_copies)


def with_retain(workload: Workload, chat_length: int, reply_length: int) -> Workload:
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

    scanned = scan_steps(batches, config)
    return Workload(
        longest=max(dataset.totals.longest for dataset in all_sets),
        sizes=StepSizes(scanned.sizes),
        examples=examples_per_step,
        mean_length=mean_length,
        steps=batches.total,
        computed=scanned.usual.computed,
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


def _with_samples(prompts: Workload, config: Config, data: Datasets, context: int) -> Workload:
    """Returns the workload of training on samples for these prompts, as if every episode reached its limit."""
    grpo = config.grpo
    samples = grpo.group_size if grpo else 1
    has_turns = bool(grpo and grpo.has_turns)
    max_length = min(rules_for(config.data, context, 0).max_length, context) if has_turns else context
    added_prompt, new_tokens, assumption = _episode_lengths(
        config, max_length - prompts.longest if has_turns else context - 1
    )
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
    sampled_step: SampledStep | None = SampledStep(episodes, prompt_tokens, new_tokens, draws, assumption)
    local_episodes = episodes
    if grpo and grpo.server:  # the devices sample only for evaluations
        sampled_step = None
        local_episodes = samples
    eval_sizes = [min(len(dataset), config.eval.limit or len(dataset)) for dataset in data.evals.values()]
    load = SamplingLoad(
        max([local_episodes, *eval_sizes]),
        prompts.longest + added_prompt,
        new_tokens,
        is_open_ended=has_turns,
        has_turns=has_turns,
        records_experts=config.replays_experts,
        max_length=max_length if assumption else longest,
    )
    return replace(
        prompts,
        longest=longest,
        sizes=StepSizes(map(with_episodes, prompts.sizes.sizes)),
        scored=with_episodes(prompts.scored) if prompts.scored and not grpo else None,  # GRPO evaluates by rewards
        examples=episodes,
        mean_length=min(length, max_length),
        computed=(prompts.computed * prompts.mean_length / samples + unshared) / length,
        usual_predicting=1.0,
        sampling=load if sampled_step or eval_sizes else None,
        sampled_step=sampled_step,
    )


def _episode_lengths(config: Config, room: int) -> tuple[int, int, str]:
    """Returns the tokens that an episode adds to its row's prompt, those that follow, and what that assumes.

    Together they are at most `room`. Tools' results count towards an episode's `max_new_tokens`, but an agent has that
    many for each reply.
    """
    grpo = config.grpo
    limit = config.training_max_new_tokens
    if not grpo or not grpo.has_own_episodes:
        return 0, min(limit, room), ""
    added_prompt = min(_ASSUMED_PROMPT_TOKENS, room // 2)
    if grpo.agent:
        new_tokens = min(grpo.max_turns * limit, room - added_prompt)
        source = "the agent's prompt"
        rest = f"grpo.max_turns={grpo.max_turns} turns"
    else:
        new_tokens = min(limit, room - added_prompt)
        source = "what reset adds to the prompt"
        rest = "turns and results"
    assumption = f"assumes {added_prompt:,} tokens for {source}, and {new_tokens:,} for {rest}; data.max_length caps it"
    return added_prompt, new_tokens, assumption


def _scoring_load(sets: dict[str, QuestionSet], samples: int) -> SamplingLoad | None:
    """Returns the most sampling that answering one of these evaluation sets takes, or None if there are none."""
    if not sets:
        return None
    longest = max(len(question.context) for question_set in sets.values() for question in question_set.questions)
    replies = max(len(question_set.questions) for question_set in sets.values()) * samples
    max_new_tokens = max(question_set.max_new_tokens for question_set in sets.values())
    return SamplingLoad(replies, longest, max_new_tokens)
