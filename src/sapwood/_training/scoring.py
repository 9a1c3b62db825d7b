"""Scores the model's replies to the evaluation sets during a run, with the weights as they then are."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from sapwood._config.plan import SamplingPlan
from sapwood._console import progress
from sapwood._generation.generator import Generator
from sapwood._generation.questions import Answer, Question, answers_to
from sapwood._generation.scorers import Scorers, mean_of
from sapwood._models.causal_lm import CausalLM
from sapwood._training.runner import ModelRunner


@dataclass(frozen=True)
class ReplyScoring:
    """Each rank answers its share of the questions, and the first scores them all."""

    questions: dict[str, list[Question]]  # by set
    most_tokens: dict[str, int]
    scorers: Scorers
    generator_for: Callable[[CausalLM, SamplingPlan], Generator]

    def run(self, runner: ModelRunner) -> dict[str, float]:
        """Means over all the sets together and, if there are several, on each."""
        world = runner.mesh.world
        shares = world.all_gather_object(self._own_replies(runner))

        def scored() -> dict[str, float]:
            scores = {}
            for name, questions in self.questions.items():
                replies = sorted(chain.from_iterable(share[name] for share in shares))
                scores[name] = self.scorers.scores([Answer(questions[one[0]], *one[1:]) for one in replies])
            titles = next(iter(scores.values()))
            means = {f"eval_{title}": mean_of([s for own in scores.values() for s in own[title]]) for title in titles}
            if len(scores) > 1:
                means |= {f"eval_{title}/{name}": mean_of(own[title]) for name, own in scores.items() for title in own}
            return {key: mean for key, mean in means.items() if mean is not None}

        return world.run_on_rank0(scored)

    def _own_replies(self, runner: ModelRunner) -> dict[str, list[tuple[int, int, str, list[int]]]]:
        world, found = runner.mesh.world, {}
        with runner.sampling() as (model, plan):
            generator = self.generator_for(model, plan)
            for name, questions in self.questions.items():
                own = questions[world.rank :: world.size]
                with progress("Answering", len(own) * generator.draw.samples) as show:
                    answers = answers_to(own, generator, self.most_tokens[name], show)
                    found[name] = [(one.question.number, one.sample, one.text, one.tokens) for one in answers]
        return found
