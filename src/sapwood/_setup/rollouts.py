"""Puts together what a method that trains on its own samples needs: its rows, rewards and tools."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec

from sapwood._config.sampling import Sampling
from sapwood._data.prepare import rules_for
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.originals import all_originals, columns_fingerprint, places_in
from sapwood._errors import Refused
from sapwood._evaluation.judge.rubric import rubric_columns
from sapwood._hashing import digest
from sapwood._inference.engine import Engine
from sapwood._inference.generator import Generator
from sapwood._rl.environments import ToolEpisodes
from sapwood._rl.episodes import Episodes, Limits, SingleReplies
from sapwood._rl.rewards import Rewards
from sapwood._rl.rollouts import Rollouts
from sapwood._server.served import ServedModel
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.model_files import ModelFiles
from sapwood._setup.reward_models import RewardModel, ScoringModels, judge_among
from sapwood._user_code import accepted, load_function

_AGENTS_MODEL_ID = "policy"  # a request may name any
_ROWS_TRIED = 16
_ROWS_CHECKED_AT_ONCE = 1024


class RolloutSetup:
    """The rows, rewards and tools of a run whose batches are its own samples. Making it loads no weights."""

    def __init__(
        self,
        files: ModelFiles,
        generation: GenerationSetup,
        reward_models: ScoringModels,
        datasets: Iterable[TokenDataset],
        steps: int,
    ) -> None:
        """Loads the rewards and tools. If there are rewards, it reads every row of the `datasets` into memory."""
        config = files.config
        grpo = config.grpo
        self._files = files
        self._generation = generation
        self._datasets = list(datasets)
        self._grpo = grpo
        self._reward_models = reward_models
        self.judge = judge_among(reward_models)
        rules = rules_for(config.data, files.base.context, 0)
        self.limits = Limits(config.training_max_new_tokens, min(rules.max_length, files.base.context))
        rewards = Rewards(grpo, self._reward_models, steps) if grpo else None
        episodes = self._episodes(rewards)
        rows = all_originals(self._datasets) if grpo or generation.constraints.reads_rows else {}
        tools = episodes.tools.definitions if isinstance(episodes, ToolEpisodes) else None
        self.rollouts = Rollouts(rows, rewards, episodes, generation.reader, generation.constraints, tools)

    def _episodes(self, rewards: Rewards | None) -> Episodes:
        """Returns the kind of episode that the settings ask for, having loaded its code."""
        grpo = self._grpo
        reader = self._generation.reader
        if not grpo or not rewards or not grpo.has_turns:
            return SingleReplies(reader, self.limits)
        if grpo.has_tools:
            return ToolEpisodes(grpo, self._files.template, reader, self.limits, rewards)
        if not find_spec("starlette") or not find_spec("uvicorn"):
            raise Refused("grpo.agent needs an extra: pip install 'sapwood[serve]'")
        from sapwood._rl.agents import AgentEpisodes

        model = ServedModel(
            id=_AGENTS_MODEL_ID,
            template=self._files.template,
            reader=reader,
            grammars=self._generation.grammars,
            system=self._files.chat_format.system,
            sampling=Sampling(),
            choices=None,
            max_new_tokens=self.limits.max_new_tokens,
            context=self.limits.max_length,
            vocab_size=self._files.base.text_config.vocab_size,
        )
        return AgentEpisodes(grpo, model)

    def columns_fingerprint(self, datasets: Sequence[TokenDataset]) -> str | None:
        """Returns a digest of the answers and other columns that the rewards are given for these rows."""
        if not self._grpo:
            return None
        rows = [self.rollouts.rows[place] for dataset in datasets for place in places_in(dataset)]
        all_columns = dict.fromkeys(name for row in rows for name in row.columns)
        used_columns = set(all_columns if self._grpo.has_own_episodes else ())
        for reward in self._grpo.code:
            used_columns.update(accepted(load_function(reward), all_columns))
        if self.judge:
            judged_columns = rubric_columns(self.judge.rubric.text)
            used_columns.update(name for name in all_columns if name.strip().casefold() in judged_columns)
        answers = [row.expected for row in rows]
        return digest(answers, columns_fingerprint((row.columns for row in rows), used_columns))

    def models_fingerprint(self) -> str | None:
        """Returns a digest of the reward models, if there are any."""
        models = self._reward_models
        fingerprints = {title: model.fingerprint() for title, model in models.items() if isinstance(model, RewardModel)}
        return digest(fingerprints) if fingerprints else None

    def try_rewards(self) -> None:
        """Tries the rewards on each data set's first rows, so that a broken one fails before any weights load."""
        rewards = self.rollouts.rewards
        if not rewards:
            return
        for dataset in self._datasets:
            examples = next(dataset.in_order(_ROWS_TRIED, _ROWS_TRIED))
            questions = self.rollouts.questions(examples)
            self.rollouts.episodes.try_on(questions)
            rewards.try_on(questions, self.rollouts.answer_with)
        if self.judge:
            for dataset in self._datasets:
                for examples in dataset.in_order(_ROWS_CHECKED_AT_ONCE):
                    self.judge.rubric.check(self.rollouts.questions(examples))
            self.judge.check()

    def check_constraints(self, limit: int | None) -> None:
        """Refuses, before any weights load, a row whose own choices or schema can't be used."""
        if self._generation.constraints.reads_rows:
            for dataset in self._datasets:
                for examples in dataset.in_order(_ROWS_TRIED, limit):
                    self.rollouts.questions(examples)

    def generator(self, engine: Engine, is_training: bool) -> Generator:
        """Returns the generator for episodes. Unless `is_training`, it samples as `sapwood eval` does."""
        generator = self._generation.generator(engine)
        params = generator.params
        if is_training:
            distribution = params.distribution._replace(temperature=self._files.config.training_temperature)
            samples = self._grpo.group_size if self._grpo else 1
            params = replace(params, distribution=distribution, samples=samples, tempers_log_probs=True)
            params = replace(params, gives_experts=self._files.config.replays_experts)
        return replace(generator, params=params)
