"""Settings for each training method, on rows that are made on the spot."""

import random
from importlib.util import find_spec
from pathlib import Path

import tiny

REWARDS = Path(__file__).with_name("rewards.py")
EPISODES = Path(__file__).with_name("short_episodes.py")
EVEN = f"{REWARDS}:even"
NAMES = ["grpo", "gspo-kl", "distill", "on-policy", "kto", "orpo", "reward", "classify", "custom", "environment"]
if find_spec("starlette") and find_spec("uvicorn"):  # an agent's endpoint needs the `serve` extra
    NAMES.append("agent")
SAMPLING = ["grpo", "gspo-kl", "on-policy", "environment", "agent"]


def rows(kind, count=12):
    generator = random.Random(1)
    if kind == "pairs":
        return tiny.pairs(count)
    chats = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in tiny.pairs(count)]
    if kind == "labelled":
        return [row | {"label": generator.random() < 0.6} for row in chats]
    if kind == "episodes":
        return [{"tree": tree, "is_flat": index % 3 == 0} for index, tree in enumerate(tiny.WORDS[:count])]
    if kind == "classes":
        texts = (tiny.sentence(generator, 3) for _ in range(count))
        return [{"text": text, "kind": "abc"[tiny.WORDS.index(text.split()[-1]) % 3]} for text in texts]
    return chats if kind == "chats" else [{"prompt": row["prompt"]} for row in chats]


def settings(name, folder, teacher):
    sampling = {"sampling": {"max_new_tokens": 6, "temperature": 0.9}}
    gspo = {"rewards": EVEN, "group_size": 3, "loss": "gspo", "beta": 0.3, "iterations": 2}
    environment = {"environment": f"{EPISODES}:Greeting", "rewards": f"{EPISODES}:even_unless_flat", "refill": True}
    agent = {"agent": f"{EPISODES}:forgetful", "beta": 0.3, "max_turns": 3}
    kind, own = {
        "environment": ("episodes", sampling | {"grpo": environment | {"group_size": 3, "staleness": 1}}),
        "agent": ("episodes", sampling | {"grpo": agent | {"group_size": 2}}),
        "grpo": ("prompts", sampling | {"grpo": {"rewards": EVEN, "group_size": 3}}),
        "gspo-kl": ("prompts", sampling | {"grpo": gspo}),
        "replay": ("prompts", sampling | {"grpo": gspo | {"replay_experts": True}}),  # for a model with experts
        "distill": ("chats", {"distill": {"teacher": str(teacher), "beta": 0.3, "temperature": 2, "sft_weight": 0.5}}),
        "on-policy": ("prompts", sampling | {"distill": {"teacher": str(teacher), "beta": 1, "on_policy": True}}),
        "kto": ("labelled", {"kto": {"beta": 0.2, "undesirable_weight": 1.5}}),
        "orpo": ("pairs", {"dpo": {"loss": "orpo", "beta": 0.5}}),
        "custom": ("chats", {"loss": f"{REWARDS.with_name('losses.py')}:cross_entropy"}),
        "reward": ("pairs", {"head": "reward"}),
        "classify": ("classes", {"head": "classify", "data.prompt": "text", "data.response": "kind"}),
    }[name]
    return own | {"data.train": str(tiny.write_jsonl(folder / f"{kind}.jsonl", rows(kind)))}
