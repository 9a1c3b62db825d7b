"""Builds what turns a row into tokens from a config's settings: the tokenizer, the chat template and the columns."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sapwood import _files
from sapwood._config.data import Columns, Data
from sapwood._config.schema import Config
from sapwood._console import warn
from sapwood._data.chat.template import Template, template_source
from sapwood._data.chat.template_defaults import without_defaults
from sapwood._data.chat.tokenizer import Tokenizer
from sapwood._data.images import ImageReader
from sapwood._models.files.tokens import add_tokens, load_tokenizer


class ConfiguredTokenizer(NamedTuple):
    """A transformers tokenizer to which a config's `new_tokens` have been added."""

    pretrained: Any
    spellings: dict[int, list[int]]  # each new token's id, and the ids that used to spell it


def configured_tokenizer(config: Config, path: Path, has_run_defaults: Callable[[], bool]) -> ConfiguredTokenizer:
    """Loads the tokenizer at `path`, with its chat template and the config's new tokens.

    `has_run_defaults` says whether a run's export wrote defaults into the template. If so they are taken out, since the
    run gives them as settings, which a user can override.
    """
    tokenizer = load_tokenizer(path, config.trust_remote_code)
    processor_template = path / "chat_template.json"
    if not tokenizer.chat_template and processor_template.is_file():
        tokenizer.chat_template = _files.read_json(processor_template).get("chat_template")
    if has_run_defaults():
        tokenizer.chat_template = without_defaults(tokenizer.chat_template)
    template = template_source(config.data.chat_template, tokenizer.chat_template)
    spellings = add_tokens(tokenizer, config.new_tokens, str(template))
    return ConfiguredTokenizer(tokenizer, spellings)


def configured_template(data: Data, pretrained_tokenizer: Any, images: ImageReader | None) -> Template:
    """Returns the chat template with the config's arguments. It warns if a named one ends turns with several tokens."""
    image_token_id = images.token_id if images else 0
    tokenizer = Tokenizer(pretrained_tokenizer, data.special_tokens == "parse", image_token_id)
    template = Template(tokenizer, data.chat_template, data.template_args, images)
    if data.chat_template:
        marker = template.end_of_turn
        if len(tokenizer.encode(marker, at_start=False)) > 1:
            warn(f"{marker} ends a turn but isn't one token, so the result stops at that text. Add it to new_tokens.")
    return template


def configured_columns(data: Data) -> Columns:
    """Returns how a config reads any row: as `data` says, or else as its only training source does."""
    source = data.train[0] if data.train and len(data.train) == 1 else data
    columns = data.columns_of(source)
    if not data.prompt and not data.text:
        return columns
    return columns.model_copy(update={"prompt": data.prompt, "response": data.response, "text": data.text})
