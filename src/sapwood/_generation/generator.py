"""Greedy replies, by transformers' own generation."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from sapwood._data.template import Template
from sapwood._forest import common_prefix
from sapwood._generation.stops import stop_settings
from sapwood._models.causal_lm import Feature
from sapwood._models.initial_weights import initial_weights
from sapwood._models.pretrained import PretrainedModel
from sapwood._models.published import in_transformers
from sapwood._models.sources import TensorSource
from sapwood._models.spec import ModelSpec

_TOKENS_IN_A_BATCH = 2**14
_MOST_IN_A_BATCH = 64


class Generator:
    """Holds a transformers model of its own, on one device."""

    def __init__(
        self,
        base: PretrainedModel,
        template: Template,
        dtype: torch.dtype,
        device: torch.device,
        weights: TensorSource | None = None,
    ) -> None:
        """`weights` stand in for the base's own."""
        from transformers import GenerationConfig

        spec = ModelSpec(base)
        model, weights = spec.meta_model, weights or initial_weights(spec)
        # transformers' fused attention leaves soft-capping out.
        options = {"attn_implementation": "eager"} if model.config.score_cap else {}
        self._model = in_transformers(spec, weights, dtype, **options).to(device)
        # Padding may follow a shared prefix only where positions, not places in the row, say how far apart tokens are.
        self._shares = model.supports(Feature.SHARED_PREFIXES) and not model.config.alibi_slopes
        # Beyond it, a table of positions has no row.
        is_bounded = model.config.learned_positions or not model.supports(Feature.SHARED_PREFIXES)
        self._context = base.context if is_bounded else math.inf
        self.tokenizer, settings = template.tokenizer, stop_settings(base, template)
        self._stops, self._stop_strings = np.atleast_1d(settings["eos_token_id"]).tolist(), settings.get("stop_strings")
        self._model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self._stops, pad_token_id=self._stops[0], stop_strings=self._stop_strings
        )

    def replies(
        self, contexts: Sequence[list[int]], most_tokens: int, show: Callable[[int], None] = lambda _: None
    ) -> list[str]:
        """Contexts of like length go together. After each batch, `show` is given how many have their reply."""
        found: dict[int, str] = {}
        waiting = sorted(range(len(contexts)), key=lambda number: -len(contexts[number]))
        while waiting:
            size = min(max(_TOKENS_IN_A_BATCH // (len(contexts[waiting[0]]) + most_tokens), 1), _MOST_IN_A_BATCH)
            rooms = [min(most_tokens, self._context - len(contexts[number])) for number in waiting[:size]]
            size = rooms.count(rooms[0])
            batch, waiting = waiting[:size], waiting[size:]
            together = [contexts[number] for number in batch]
            found.update(
                zip(batch, self._generate(together, int(rooms[0])) if rooms[0] > 0 else [""] * size, strict=True)
            )
            show(len(found))
        return [found[number] for number in range(len(contexts))]

    def reply(self, context: list[int], most_tokens: int, show: Callable[[str], None] | None = None) -> str:
        """`show` is given the text as it comes."""
        return self._generate([context], most_tokens, self._streamer(show) if show else None)[0]

    def text(self, tokens: list[int]) -> str:
        """A reply without the mark that ends it."""
        end = next((index for index, token in enumerate(tokens) if token in self._stops), len(tokens))
        text = self.tokenizer.decode(tokens[:end])
        return text.partition(self._stop_strings[0])[0] if self._stop_strings else text

    @torch.no_grad()
    def _generate(self, contexts: list[list[int]], most_tokens: int, streamer: Any = None) -> list[str]:
        """A prefix that all the contexts share is computed once, so the padding goes after it."""
        shared, cache = self._shared_prefix(contexts)
        longest = max(map(len, contexts))
        rows = [context[:shared] + [-1] * (longest - len(context)) + context[shared:] for context in contexts]
        ids = torch.tensor(rows, device=self._model.device)
        generated = self._model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=most_tokens,
            streamer=streamer,
            tokenizer=self.tokenizer.pretrained,
            **cache,
        )
        return [self.text(tokens) for tokens in generated[:, longest:].tolist()]

    def _shared_prefix(self, contexts: list[list[int]]) -> tuple[int, dict[str, Any]]:
        from transformers import DynamicCache, DynamicLayer

        if not self._shares:
            return 0, {}
        first = np.array(contexts[0])
        shared = min(common_prefix(first, np.array(context[:-1])) for context in contexts)
        cache = DynamicCache(config=self._model.config)
        # A window or a recurrent state would count the padding as distance.
        if len(contexts) == 1 or not shared or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return 0, {}
        prefix = torch.tensor([contexts[0][:shared]], device=self._model.device)
        # transformers is renaming this argument.
        keyword = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        self._model.base_model(prefix, use_cache=True, **{keyword: cache})
        cache.batch_repeat_interleave(len(contexts))
        return shared, {keyword: cache}

    def _streamer(self, show: Callable[[str], None]) -> Any:
        from transformers import TextStreamer

        class Streamer(TextStreamer):  # type: ignore[misc]
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                show(text)

        return Streamer(self.tokenizer.pretrained, skip_prompt=True, skip_special_tokens=True)
