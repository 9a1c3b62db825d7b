"""The settings of the training methods other than plain fine-tuning."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from sapwood._config.judge import has_secret
from sapwood._config.scorers import JUDGE, Function, Reward, is_code, title_of
from sapwood._config.values import Amount, Count, Duration, Positive, Section, Share, Text, Whole, names, seconds

SERVER_KEY_VARIABLE = "SAPWOOD_GRPO_API_KEY"


class Dpo(Section):
    """Preference tuning."""

    beta: Positive = 0.1
    """How closely the model is held to the reference. For `simpo` it scales the reward, and 2 is usual.
    For `orpo` it is the weight of the odds ratio."""
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid` is DPO's own. `simpo` and `orpo` need no reference."""
    sft_weight: Amount = 0.0
    """The weight of the ordinary loss on the chosen replies."""
    reference: Text | None = None
    """A model with the same tokens; by default, the model as it stands at step 0."""
    margin: Amount | None = None
    """The reward margin that `simpo` aims at; 0.5 by default."""

    @property
    def target_margin(self) -> float:
        """The value of `margin`, or its default if it isn't set."""
        return 0.5 if self.margin is None else self.margin

    @model_validator(mode="after")
    def _check_all_used(self) -> Self:
        if self.margin is not None and self.loss != "simpo":
            raise ValueError("takes margin only with loss: simpo")
        if self.reference and self.loss in ("simpo", "orpo"):
            raise ValueError(f"takes no reference with loss: {self.loss}")
        if self.sft_weight and self.loss == "orpo":
            raise ValueError("takes no sft_weight with loss: orpo, which has that term already")
        return self


class Kto(Section):
    """Tuning on replies that are each labelled true or false."""

    beta: Positive = 0.1
    """How closely the model is held to what it was at step 0."""
    desirable_weight: Amount = 1.0
    """The weight of the rows whose label is true."""
    undesirable_weight: Amount = 1.0
    """The weight of the others."""


class Distill(Section):
    """Distillation from a teacher."""

    teacher: Text
    """A model with the same tokens, apart from added ones."""
    beta: Share = 0.0
    """0 is forward KL, 1 reverse KL, and between them a generalized Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """Of both models' softmax in the loss."""
    sft_weight: Amount = 0.0
    """The weight of the ordinary loss on the data's replies, which is added."""
    on_policy: bool = False
    """Rows are prompts, and the loss is on the student's own samples."""

    @model_validator(mode="after")
    def _check_all_used(self) -> Self:
        if self.on_policy and self.sft_weight:
            raise ValueError("takes no sft_weight with on_policy, where the data has no replies")
        return self


def _weighted_rewards(given: Any) -> Any:
    """Returns `grpo.rewards` as a list with one `{scorer: weight}` for each reward. A bare name weighs 1."""
    items = [given] if isinstance(given, dict) else names(given)
    rewards = []
    for item in items:
        weights = item if isinstance(item, dict) else {item: 1.0}
        for scorer, weight in weights.items():
            rewards.append({scorer: weight})
    return rewards


class Grpo(Section):
    """Reinforcement learning from rewards. Rows are prompts."""

    rewards: Annotated[tuple[dict[Reward, float], ...], BeforeValidator(_weighted_rewards)] = ()
    """Scorers as in `eval.metrics` and reward models, or mappings of them to weights. They are added up."""
    environment: Function | None = None
    """A class as for TRL's `environment_factory`, such as `env.py:Game`. Its methods are tools, and each episode gets
    an instance. With `get_reward`, `rewards` may be left out."""
    agent: Function | None = None
    """An `async def run(client, row)` that plays an episode through an `openai.AsyncOpenAI`, and returns its reward."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """Samples for each prompt; TRL's `num_generations`."""
    loss: Literal["dapo", "grpo", "dr_grpo", "cispo", "gspo"] = "dapo"
    """`gspo` has one ratio for each sequence."""
    beta: Amount = 0.0
    """The weight of the KL term to the model at step 0, which is then in memory too."""
    epsilon: Positive = 0.2
    """Ratios are clipped this far from one."""
    epsilon_high: Positive | None = None
    """The same above one, if it differs. For `cispo` it is the largest ratio itself, 5 by default."""
    iterations: Count = 1
    """Updates on each step's samples."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation advantages are divided by."""
    mask_truncated: bool = False
    """Leave out of the loss the replies that reach their limit."""
    tools: Annotated[tuple[Function, ...], BeforeValidator(names)] = ()
    """Functions that the model may call, named as scorers are. They need type hints and a Google-style docstring."""
    max_turns: Count = 8
    """Most turns of the model's in an episode with tools. An agent counts its own."""
    timeout: Duration = "5m"
    """How long a call to a reward, a tool or an environment may take, and an agent between its requests."""
    staleness: Annotated[Whole, Field(le=8)] = 0
    """How many steps sampling runs ahead of training. Above 0 it changes the result, and is corrected for."""
    refill: bool = False
    """Sample further prompts in place of the groups whose rewards are all equal, up to three times a step."""
    server: Text | None = None
    """With LoRA, the URL of a `sapwood serve` or vLLM that samples for training. The key is `SAPWOOD_GRPO_API_KEY`."""
    replay_experts: bool = False
    """In a mixture of experts, train each token with the experts that sampling chose for it."""

    @property
    def has_own_episodes(self) -> bool:
        """Whether the user's code is given each row, and decides what the model is asked."""
        return bool(self.environment or self.agent)

    @property
    def has_tools(self) -> bool:
        """Whether Sapwood itself runs the model's tool calls."""
        return bool(self.tools or self.environment)

    @property
    def has_turns(self) -> bool:
        """Whether an episode can be more than one reply."""
        return self.has_tools or bool(self.agent)

    @property
    def scorers(self) -> dict[str, str]:
        """Each reward's full name, by the title that its score goes under."""
        return {title_of(scorer): scorer for reward in self.rewards for scorer in reward}

    @property
    def weights(self) -> dict[str, float]:
        """Each reward's weight, by the title that its score goes under."""
        return {title_of(scorer): weight for reward in self.rewards for scorer, weight in reward.items()}

    @property
    def code(self) -> list[str]:
        """The names of the rewards that are the user's own functions."""
        return list(filter(is_code, self.scorers.values()))

    @property
    def uses_judge(self) -> bool:
        """Whether the judge is among the rewards."""
        return JUDGE in self.scorers.values()

    @property
    def timeout_seconds(self) -> float:
        return seconds(self.timeout)

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        if not self.rewards and not self.has_own_episodes:
            raise ValueError("needs rewards, an environment or an agent, as in grpo.rewards=final_number")
        if self.agent and self.has_tools:
            raise ValueError("takes an agent without tools or an environment, since an agent runs its own")
        return self

    @model_validator(mode="after")
    def _check_no_secret(self) -> Self:
        if has_secret(self.server or ""):
            raise ValueError(
                f"has a server with a login or query, which would be saved. Put the key in {SERVER_KEY_VARIABLE}"
            )
        return self

    @model_validator(mode="after")
    def _check_replay(self) -> Self:
        if self.replay_experts and self.server:
            raise ValueError("takes replay_experts or a server, since a server doesn't say which experts it chose")
        return self

    @model_validator(mode="after")
    def _check_distinct_titles(self) -> Self:
        tool_titles = {title_of(tool) for tool in self.tools}
        episode_title = title_of(self.environment or self.agent or "")
        if len(self.scorers) < len(self.rewards) or episode_title in self.scorers or len(tool_titles) < len(self.tools):
            raise ValueError("has two rewards or two tools of the same name. Rename one")
        return self
