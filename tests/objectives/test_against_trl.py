"""Each loss and its gradient against TRL's own trainers, on the same samples and in one microbatch."""

import json
import statistics

import games
import methods
import pytest
import tiny
import torch
import trl
from datasets import Dataset
from matrix import Session
from reference import assert_same, theirs
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl.chat_template_utils import qwen2_5_chat_template, qwen3_chat_template

import sapwood
from bench.scripted import make_trl_follow, sapwood_following
from sapwood._rl.rollouts import Rewarded
from sapwood._setup.sampler import sampler_for

pytestmark = pytest.mark.slow


@pytest.fixture
def trainer(model, tmp_path):
    def trainer(kind, config, rows, arguments=None, policy=None, model=model, **more):
        usual = {"output_dir": tmp_path / "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        usual |= {"report_to": "none", "per_device_train_batch_size": len(rows)}
        tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>")
        own = {"args": config(**usual | (arguments or {})), "train_dataset": Dataset.from_list(rows)}
        made = kind(model=policy or theirs(model), processing_class=tokenizer, **own, **more)
        made.model.train()
        made.current_gradient_accumulation_steps = 1
        return made

    return trainer


def move(*models):
    """The same way for each, so that ratios and margins are away from their start."""
    for model in models:
        generator = torch.Generator().manual_seed(0)
        for _, weight in sorted(model.named_parameters()):
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator)


def assert_as_theirs(session, prepared, model, loss, tolerance=1e-4):
    loss.backward()
    result = session.runner.forward_backward(session.objective, prepared)
    assert result.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert_same((1, session.gradients()), (1, expected), tolerance)


def padded(sequences, on_the_left=False):
    rows = [torch.tensor(one) for one in sequences]
    return torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left" if on_the_left else "right")


def patchy(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[0] % 5 for ids in completion_ids]


async def long_prompts(prompts, completion_ids, **_):
    """With nothing for the first group, and some in the second."""
    return [
        None if n < 6 else len(one[0]["content"]) * (ids[-1] % 2)
        for n, (one, ids) in enumerate(zip(prompts, completion_ids, strict=True))
    ]


@pytest.mark.parametrize(
    ("ours", "their"),
    [
        ({}, {}),
        ({"loss": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
        ({"loss": "gspo"}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
        (
            {"iterations": 2, "epsilon_high": 0.28, "mask_truncated": True},
            {"epsilon_high": 0.28, "mask_truncated_completions": True},
        ),
        ({"iterations": 2, "loss": "grpo", "beta": 0.1}, {"loss_type": "grpo", "beta": 0.1}),
        (
            {"iterations": 2, "loss": "dr_grpo", "scale_rewards": "none"},
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
        ),
        ({"iterations": 2, "loss": "cispo", "epsilon_high": 1.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
        (
            {"iterations": 2, "loss": "gspo", "epsilon": 0.05, "scale_rewards": "batch", "beta": 0.2},
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 0.05,
                "scale_rewards": "batch",
                "beta": 0.2,
            },
        ),
    ],
    ids=str,
)
def test_grpo(trainer, job, model, tmp_path, ours, their):
    rows, rewards = methods.rows("prompts", 4), [patchy, {long_prompts: 0.1}]
    job |= {"data.train": tiny.write_jsonl(tmp_path / "prompts.jsonl", rows), "data.shuffle": False}
    session = Session(
        job,
        {"grpo": {"rewards": rewards, "group_size": 4} | ours, "sampling": {"max_new_tokens": 40, "temperature": 0.8}},
    )
    with torch.no_grad():  # so that some replies end
        session.runner.model.model.norm.weight.mul_(0.3)
    batches = session.own_batches()
    policy = theirs(model)
    for one in (policy, *([session.objective.context.frozen.model] if "beta" in ours else [])):
        one.model.norm.weight.data.copy_(session.runner.model.model.norm.weight)
    batch = next(batches)
    assert 0 < batch.extras["is_cut"].sum() < 16

    arguments = {
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 40,
        "temperature": 0.8,
    }
    arguments |= {"num_iterations": ours.get("iterations", 1), "reward_weights": [1, 0.1]}
    made = trainer(
        trl.GRPOTrainer, trl.GRPOConfig, rows, arguments | their, policy, reward_funcs=[patchy, long_prompts]
    )
    if made.ref_model:
        made.ref_model.load_state_dict(policy.state_dict())
    replies = padded([tokens[is_target].tolist() for one in batch.examples for tokens, is_target in one.sequences()])
    policy.generate = lambda input_ids, **_: torch.cat([input_ids, replies.clamp(min=0)], dim=1)
    inputs = made._generate_and_score_completions([row for row in rows for _ in range(4)])

    prepared = session.objective.prepare(batch)
    assert (len(prepared.examples) < 16) == ("beta" not in ours)
    if "iterations" in ours:
        move(policy, session.runner.model)
    assert_as_theirs(session, prepared, policy, made._compute_loss(policy, inputs))


class Woods(games.Game):
    """Its tools are ordinary and async, give text and other values, and may raise."""

    async def count(self, letter: str) -> dict:
        """Counts a letter in the tree's name.

        Args:
            letter: Which.
        """
        if len(letter) != 1:
            raise ValueError("that isn't one letter")
        return {"count": self.secret.count(letter)}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def brevity(completions, **_):
    return [1 / len(messages) for messages in completions]


OAK, ASH = call("ask", tree="oak"), call("ask", tree="ash")
EPISODES = [  # the model's turns, for the secrets oak and ash
    [OAK, OAK, "oak"],
    [OAK, ASH, call("count", letter="k"), "the oak"],
    [f"near the root\n{ASH}\n{OAK}", "old"],
    ["elm"],
    [call("count", letter="ash"), ASH, "ash"],
    [OAK, OAK, OAK, ASH],  # whose last call is past the limit of turns, and isn't run
    [ASH, ASH, "tall"],
    [call("ask", wood="ash"), "fir"],
]


@pytest.mark.parametrize(
    ("template", "loss"), [(qwen2_5_chat_template, "dapo"), (qwen3_chat_template, "grpo")], ids=["qwen2.5", "qwen3"]
)
def test_an_environment(trainer, job, models, template, loss):
    model = models("llama", template, pad_token_id=0, max_position_embeddings=2048)
    rows = [{"prompt": [{"role": "user", "content": "guess the "}], "secret": tree} for tree in ("oak", "ash")]
    tokenizer = AutoTokenizer.from_pretrained(model)
    script = [[[tokenizer.encode(turn + tokenizer.eos_token) for turn in episode] for episode in EPISODES]]

    grpo = {"environment": Woods, "rewards": [brevity], "group_size": 4, "max_turns": 4, "loss": loss}
    job |= {"model": str(model), "data.train": rows, "data.shuffle": False, "batch.examples": 2}
    session = Session(job, {"grpo": grpo, "sampling": {"max_new_tokens": 900, "temperature": 0.8}})
    with sapwood_following(script, group_size=4):
        batch = next(session.own_batches())

    arguments = {"per_device_train_batch_size": 8, "num_generations": 4, "max_tool_calling_iterations": 3}
    arguments |= {"max_completion_length": 900, "temperature": 0.8, "loss_type": loss}
    made = trainer(
        trl.GRPOTrainer, trl.GRPOConfig, rows, arguments, model=model, reward_funcs=brevity, environment_factory=Woods
    )
    make_trl_follow(script, made.model)
    inputs = made._generate_and_score_completions([row for row in rows for _ in range(4)])

    their_tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    is_real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1).bool()
    is_trained = torch.cat([torch.zeros_like(inputs["prompt_mask"]), inputs["tool_mask"]], dim=1).bool()
    assert len(batch.examples) == len(EPISODES)
    for number, example in enumerate(batch.examples):
        ((tokens, is_target),) = example.sequences()
        assert tokenizer.decode(tokens) == tokenizer.decode(their_tokens[number, is_real[number]])
        assert tokens.tolist() == their_tokens[number, is_real[number]].tolist()
        assert is_target.tolist() == is_trained[number, is_real[number]].tolist()
        assert tokens[is_target].tolist() == [token for turn in script[0][number] for token in turn]
    prepared = session.objective.prepare(batch)
    assert_as_theirs(session, prepared, made.model, made._compute_loss(made.model, inputs), 1e-5)


async def forgetful(client, row):
    """Its second request leaves out the first reply, so its episode is two sequences."""
    reward = 0
    for question in row["prompt"], row["prompt"] + " grows":
        messages = [{"role": "user", "content": question}]
        response = await client.chat.completions.create(model="any", messages=messages, max_tokens=len(question))
        reward += len(response.choices[0].message.content or "")
    return reward


def sampled_log_probs(model, trajectory, temperature):
    """Returns the log-prob of each token that the model wrote, a sequence at a time."""
    log_probs = []
    for sequence in trajectory.sequences:
        tokens = torch.tensor(sequence.tokens)
        sampled = torch.tensor(sequence.sampled)
        logits = model(tokens[None]).logits[0, sampled - 1] / temperature
        log_probs.append(logits.log_softmax(1).gather(1, tokens[sampled, None])[:, 0])
    return torch.cat(log_probs)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"grpo.iterations": 2}),  # which has the general loss, and not the head's own correction
        ("gemma2", {"batch.micro_tokens": 32}),  # whose capped logits go through PyTorch's kernels
        ("starcoder2", {}),  # which its transformers class runs
    ],
    ids=str,
)
def test_stale_samples_are_corrected_as_by_token_truncate(job, models, family, changes):
    """TRL corrects only vLLM's samples, so the reference is its formula, with transformers for both sets of weights."""
    job |= {"data.train": [{"prompt": word} for word in tiny.WORDS], "batch.examples": 3}
    model = models(family)
    job |= {"model": str(model), "sampling.temperature": 0.8}
    session = Session(job, {"grpo": {"agent": forgetful, "group_size": 4, "staleness": 1}}, changes)
    session.own_batches()
    sampler = sampler_for(session.setup, session.rollouts, session.runner)
    prompts = next(iter(session.setup.batches()))
    in_flight = sampler.begin(prompts, version=0)
    stale = theirs(model)
    policy = theirs(model)
    for _ in range(5):
        move(policy, session.runner.model)
    all_trajectories, metrics = sampler.finish(in_flight)
    sampler.loop.close()
    trajectories = [trajectory for trajectory in all_trajectories if trajectory.sample >= trajectory.group]
    in_flight.rewarded = Rewarded(trajectories, metrics)  # groups of 4, 3 and 2
    assert len(trajectories) == 9 and all(len(trajectory.sequences) == 2 for trajectory in trajectories)

    terms = []
    ratios = []
    for trajectory in trajectories:
        rewards = [other.reward for other in trajectories if other.group == trajectory.group]
        advantage = (trajectory.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        log_probs = sampled_log_probs(policy, trajectory, 0.8)
        ratios.append((log_probs - sampled_log_probs(stale, trajectory, 0.8)).exp().detach())
        terms.append(-advantage * ratios[-1].clamp(max=3) * (log_probs - log_probs.detach()).exp())
    assert 0 < (torch.cat(ratios) > 3).float().mean() < 0.5  # some are truncated
    prepared = session.objective.prepare(sampler.batch_of(in_flight).batch)
    assert_as_theirs(session, prepared, policy, torch.cat(terms).mean(), 1e-5)


def first_batch(job, tmp_path, rows, **settings):
    session = Session(
        job,
        {
            "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
            "data.shuffle": False,
            "batch.examples": len(rows),
        },
        settings,
    )
    return session, next(session.own_batches())


@pytest.fixture
def model(models):
    """Nothing follows the end of the last turn, where TRL would train on it too."""
    return models("llama", tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"), pad_token_id=0)


def test_kto(trainer, job, model, tmp_path):
    settings = {"beta": 0.3, "undesirable_weight": 1.4}
    made = trainer(trl.KTOTrainer, trl.KTOConfig, methods.rows("labelled", 6), settings, ref_model=theirs(model))
    rows = made.train_dataset.select_columns(["prompt", "completion", "label"]).to_list()  # as it has shuffled them
    session, batch = first_batch(job, tmp_path, rows, kto=settings)
    for policy in made.model, session.runner.model:
        policy.model.norm.weight.data.mul_(0.5)  # a flatter model finds mismatched replies likelier
    prepared = session.objective.prepare(batch)
    assert prepared.extras["baseline"][0] > 0
    assert_as_theirs(
        session, prepared, made.model, made.compute_loss(made.model, made.data_collator(list(made.train_dataset)))
    )


def test_orpo(trainer, job, tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    rows = methods.rows("pairs", 5)
    session, batch = first_batch(job, tmp_path, rows, dpo={"loss": "orpo", "beta": 0.4})
    made, inputs = trainer(ORPOTrainer, ORPOConfig, rows, {"beta": 0.4, "remove_unused_columns": False}), {}
    for side, name in enumerate(("chosen", "rejected")):
        sequences = [pair.sequences()[side] for pair in batch.examples]
        ids, is_target = (padded([one[part].astype(int) for one in sequences]) for part in (0, 1))
        inputs |= {f"{name}_input_ids": ids.clamp(min=0), f"{name}_attention_mask": (ids >= 0).long()}
        inputs[f"{name}_labels"] = ids.masked_fill(is_target != 1, -100)
    assert_as_theirs(session, session.objective.prepare(batch), made.model, made.compute_loss(made.model, inputs))


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.3, 2), (1, 0.7)])
def test_distillation(trainer, job, models, tmp_path, beta, temperature):
    teacher, rows = models("gemma2", hidden_size=48), methods.rows("chats", 5)
    session, batch = first_batch(
        job, tmp_path, rows, distill={"teacher": teacher, "beta": beta, "temperature": temperature}
    )
    made = trainer(
        trl.DistillationTrainer,
        trl.DistillationConfig,
        rows,
        {"beta": beta, "temperature": temperature},
        teacher_model=theirs(teacher),
    )
    prompts, replies = zip(*(one.last_reply() for one in batch.examples), strict=True)
    inputs = {}
    for name, ids in ("prompt", padded(prompts, on_the_left=True)), ("completion", padded(replies)):
        inputs |= {f"{name}_ids": ids.clamp(min=0), f"{name}_mask": (ids >= 0).long()}
    assert_as_theirs(session, batch, made.model, made.compute_loss(made.model, inputs))


def test_a_reward_model(trainer, job, tmp_path):
    rows = methods.rows("pairs", 5)
    job["data.train"] = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    job["model"] = sapwood.train(job, head="reward", steps=1)["model"]
    session, batch = first_batch(job, tmp_path, rows)
    policy = AutoModelForSequenceClassification.from_pretrained(job["model"])
    made = trainer(trl.RewardTrainer, trl.RewardConfig, rows, policy=policy)
    assert_as_theirs(session, batch, policy, made.compute_loss(policy, made.data_collator(list(made.train_dataset))))
