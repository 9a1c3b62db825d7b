"""Times whole steps of GRPO on four-turn episodes: beside TRL's trainer, and with slow tools at a staleness of 1 and 0.

The model guesses a number three times through a tool, and then answers. Every program plays the same scripted episodes,
and decodes each of their tokens. The guesses are random, so rewards differ within each group.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from bench import ours
from bench.scripted import Script, make_trl_follow, sapwood_following
from bench.turns import Ratio, contestant, duel, processor, wait_for_turn
from bench.workloads import MODEL, RANK

GROUP_SIZE = 8
GUESSES = 3
MAX_NEW_TOKENS = 512
TRL_MICROBATCH = 4


class TurnClock:
    """Stands still while the other program has its turn, so that a tool can't do its waiting then."""

    def __init__(self) -> None:
        self._seconds_paused = 0.0
        self._paused_at: float | None = None

    def now(self) -> float:
        return (self._paused_at or time.perf_counter()) - self._seconds_paused

    def sleep(self, seconds: float) -> None:
        end = self.now() + seconds
        while (seconds_left := end - self.now()) > 0:
            time.sleep(max(seconds_left, 0.001))

    def wait_for_turn(self, **facts: float) -> None:
        self._paused_at = time.perf_counter()
        wait_for_turn(**facts)
        self._seconds_paused += time.perf_counter() - self._paused_at
        self._paused_at = None


CLOCK = TurnClock()


class Game:
    def reset(self, secret: int, wait: float, **_: object) -> None:
        self.secret = secret
        self.wait = wait
        self.distances = []

    def guess(self, number: int) -> str:
        """Says whether the secret number is higher or lower than a guess.

        Args:
            number: The guess, from 1 to 100.
        """
        CLOCK.sleep(self.wait / GUESSES)
        self.distances.append(abs(number - self.secret))
        if number == self.secret:
            return "Correct."
        return "Higher." if self.secret > number else "Lower."

    def get_reward(self) -> float:
        return -min(self.distances, default=100) / 100


def tokenizer_with_tools():
    """Returns the model's tokenizer with Qwen2.5's template, whose tool calls TRL can parse."""
    from trl.chat_template_utils import qwen2_5_chat_template

    return AutoTokenizer.from_pretrained(MODEL, chat_template=qwen2_5_chat_template)


def rows_for(count: int, wait: float) -> list[dict]:
    generator = random.Random(0)
    rows = []
    for number in range(count):
        question = f"Game {number + 1}: I am thinking of a number from 1 to 100. Guess three times, and then answer."
        rows.append({"prompt": [{"role": "user", "content": question}], "secret": generator.randint(1, 100)})
    return [row | {"wait": wait} for row in rows]


def script_for(steps: int, prompts: int) -> Script:
    """Returns every step's episodes. The first step only warms up, so most of its episodes answer without a guess."""
    generator = random.Random(0)
    tokenizer = tokenizer_with_tools()

    def episode(guesses: int) -> list[list[int]]:
        *numbers, answer = generator.sample(range(1, 101), guesses + 1)
        calls = [json.dumps({"name": "guess", "arguments": {"number": number}}) for number in numbers]
        turns = [f"<tool_call>\n{call}\n</tool_call>" for call in calls] + [f"I think that the number is {answer}."]
        return [tokenizer.encode(turn + tokenizer.eos_token) for turn in turns]

    count = prompts * GROUP_SIZE
    warm_up = [episode(1), *(episode(0) for _ in range(count - 1))]
    return [warm_up, *([episode(GUESSES) for _ in range(count)] for _ in range(steps - 1))]


def by_sapwood(rows: list[dict], script: Script, folder: Path, staleness: int) -> None:
    (folder / "template.jinja").write_text(tokenizer_with_tools().chat_template)
    settings = {
        "data": {"train": rows, "shuffle": False, "chat_template": str(folder / "template.jinja")},
        "grpo": {"environment": Game, "group_size": GROUP_SIZE, "staleness": staleness},
        "sampling.max_new_tokens": MAX_NEW_TOKENS,
        "batch.examples": len(script[0]) // GROUP_SIZE,
        "steps": len(script),
        "lora.rank": RANK,
        "export.merge": False,
        "log.every": 1,
    }
    ours.wait_for_turn = CLOCK.wait_for_turn
    with sapwood_following(script, GROUP_SIZE):
        ours.train_in_turns(MODEL, settings, {"device": "cpu", "precision": "fp32", "output": folder / "run"})


def by_trl(rows: list[dict], script: Script, folder: Path) -> None:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback

    class InTurns(TrainerCallback):
        def on_step_begin(self, _: object, state: object, *__: object, **___: object) -> None:
            wait_for_turn(**state.log_history[-1] if state.log_history else {})

    config = trl.GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        max_steps=len(script),
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        shuffle_dataset=False,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_NEW_TOKENS,
        per_device_train_batch_size=TRL_MICROBATCH,
        gradient_accumulation_steps=len(script[0]) // TRL_MICROBATCH,
    )
    trainer = trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer_with_tools(),
        environment_factory=Game,
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[InTurns()],
    )
    make_trl_follow(script, trainer.model)
    trainer.train()


def take_part(program: str, case: str, steps: int, folder: Path) -> None:
    """`program` is "trl", or Sapwood's staleness. `case` is JSON: [prompts in a step, seconds of waiting]."""
    prompts, wait = json.loads(case)
    rows = rows_for(steps * prompts, wait)
    script = script_for(steps, prompts)
    folder.mkdir()
    if program == "trl":
        by_trl(rows, script, folder)
    else:
        by_sapwood(rows, script, folder, int(program))


def entered(program: str, prompts: int, wait: float, rounds: int, folder: Path):
    steps = rounds + 4  # so that sampling still runs ahead in the last round
    return contestant(["bench.turns", "bench.episodes:take_part", program, [prompts, wait], steps, folder / program])


def timed_steps(folder: Path) -> list[dict]:
    """Returns the metrics of Sapwood's steps after the first, having checked that they were whole."""
    steps = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))[1:]
    assert steps and all(step["turns"] == GUESSES + 1 and not step["flat_groups"] for step in steps), steps
    return steps


def against_trl(prompts: int, rounds: int, folder: Path) -> float:
    """Prints the comparison, and returns the seconds of Sapwood's step."""
    with entered("0", prompts, 0, rounds, folder) as sapwood, entered("trl", prompts, 0, rounds, folder) as trl:
        ratio = duel(sapwood, trl, rounds)
    for our_step, their_step in zip(timed_steps(folder / "0"), trl.facts, strict=False):
        assert our_step["completion_length"] == their_step["completions/mean_length"], (our_step, their_step)
        assert abs(our_step["reward"] - their_step["reward"]) < 1e-6, (our_step, their_step)
    seconds = statistics.median(sapwood.seconds)
    print(f"Sapwood: {seconds:.1f} s and {sapwood.gib:.1f} GiB.", end=" ")
    print(f"TRL: {statistics.median(trl.seconds):.1f} s and {trl.gib:.1f} GiB. Against TRL: {ratio}", flush=True)
    return seconds


def with_slow_tools(prompts: int, wait: float, rounds: int, folder: Path) -> None:
    """Steps that overlap are long and short by turns, so this compares their totals."""
    with entered("1", prompts, wait, rounds, folder) as ahead, entered("0", prompts, wait, rounds, folder) as in_step:
        ratio = Ratio(duel(ahead, in_step, rounds).rounds, sum(in_step.seconds) / sum(ahead.seconds))
    for staleness in "0", "1":
        timed_steps(folder / staleness)
    print(f"With tools that wait {wait:.1f} s in each episode, a step takes", end=" ")
    print(f"{statistics.mean(in_step.seconds):.1f} s, and {statistics.mean(ahead.seconds):.1f} s ahead: {ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2, help=f"in a step, with {GROUP_SIZE} episodes each")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--no-waiting", action="store_true", help="only compare with TRL")
    parser.add_argument("--wait", type=float, help="leave TRL out, and have an episode's tools wait so many seconds")
    options = parser.parse_args()
    print(processor())
    wait = options.wait
    if wait is None:
        with tempfile.TemporaryDirectory() as folder:
            wait = against_trl(options.prompts, options.rounds, Path(folder))
    if not options.no_waiting:
        with tempfile.TemporaryDirectory() as folder:
            with_slow_tools(options.prompts, wait, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
