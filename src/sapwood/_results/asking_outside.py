"""Puts an evaluation's questions to a model in another engine, and says which of them it failed to answer."""

from collections.abc import Sequence

from sapwood._console import progress, warn
from sapwood._errors import SapwoodError
from sapwood._evaluation.outside import OutsideModel, Prompting, Response
from sapwood._evaluation.questions import Question
from sapwood._setup.generation import GenerationSetup
from sapwood._setup.model_files import ModelFiles


def ask_outside(
    model: OutsideModel,
    questions: Sequence[Question],
    files: ModelFiles,
    generation: GenerationSetup,
    max_new_tokens: int,
    shares_tokens: bool = False,
    relies_on_defaults: bool = False,
) -> list[Response]:
    """Returns the model's responses, having asked it as the model of `files` is asked. `Prompting` has the flags."""
    config = files.config
    prompting = Prompting(
        template=files.template,
        reader=generation.reader,
        chat_format=files.chat_format,
        sampling=config.sampling,
        seed=config.seed,
        shares_tokens=shares_tokens,
        relies_on_defaults=relies_on_defaults,
    )
    with progress(f"Asking {model.engine}", len(questions) * config.sampling.samples) as show:
        responses = model.respond(questions, prompting, max_new_tokens, show)

    failed = [response.answer for response in responses if response.answer.error]
    if failed:
        first = failed[0]
        example = f"For {first.question.file}, line {first.question.line}, it said: {first.error}"
        if len(failed) == len(responses):
            raise SapwoodError(f"{model.engine} refused every request. {example}")
        warn(f"{model.engine} refused {len(failed):,} of {len(responses):,} requests, which count as empty. {example}")
    return responses
