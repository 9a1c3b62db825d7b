"""Keeps the models that requests can name, and loads and unloads adapters while the server runs."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sapwood._errors import Refused
from sapwood._server.bodies import LoadAdapterBody
from sapwood._server.engine_loop import EngineLoop
from sapwood._server.errors import ApiError
from sapwood._server.served import AdapterFinder, ServedModel

_MAX_MODELS = 64


class ModelRegistry:
    """The served models by id. It belongs to the event loop.

    A model is listed only while the engine has its weights, so a job that is submitted for a listed model finds them.
    """

    def __init__(self, models: Iterable[ServedModel], engine: EngineLoop, find_adapter: AdapterFinder | None) -> None:
        """Without `find_adapter`, the models can't be changed."""
        self._models = {model.id: model for model in models}
        self._engine = engine
        self._find_adapter = find_adapter
        self._changing = asyncio.Lock()
        self._versions = itertools.count()
        self._created = int(time.time())

    def get(self, model_id: str | None) -> ServedModel:
        """Returns the model with this id, which may be left out if there is only one. Raises `ApiError`."""
        if model_id is None and len(self._models) == 1:
            (model_id,) = self._models
        if model_id is None:
            raise ApiError(400, f"The request names no model. The models are: {', '.join(self._models)}.", "model")
        if model_id not in self._models:
            message = f'There is no model "{model_id[:100]}". The models are: {", ".join(self._models)}.'
            raise ApiError(404, message, "model", "model_not_found")
        return self._models[model_id]

    def card(self, model_id: str) -> dict[str, Any]:
        """Returns a model's entry in /v1/models. `max_model_len` and `root` are vLLM's names."""
        model = self.get(model_id)
        fields = {"object": "model", "created": self._created, "owned_by": "sapwood"}
        if self._find_adapter:
            fields["root"] = model.root
        return {"id": model_id, **fields, "max_model_len": model.context}

    def cards(self) -> list[dict[str, Any]]:
        """Returns every model's entry in /v1/models."""
        return list(map(self.card, self._models))

    def adapter_finder(self) -> AdapterFinder:
        """Returns the function that finds adapters, or raises `ApiError` if the operator hasn't allowed any."""
        if self._find_adapter is None:
            raise ApiError(403, "Loading adapters is off. Start the server with --allow-adapters FOLDER.")
        return self._find_adapter

    async def load(self, body: LoadAdapterBody) -> None:
        """Adds or replaces an adapter. Requests that are under way finish with the weights that they began with."""
        name = body.lora_name
        async with self._changing:
            replaced = self._adapter(name) if name in self._models else None
            if replaced and not body.load_inplace:
                raise ApiError(400, f'"{name}" is loaded already. To replace it, set load_inplace=true.', "lora_name")
            if not replaced and len(self._models) >= _MAX_MODELS:
                raise ApiError(400, f"The server has its limit of {_MAX_MODELS} models. Unload one first.")
            key = f"{name}/{next(self._versions)}"  # no model that was there from the start has this id
            try:
                checked = await asyncio.to_thread(self.adapter_finder(), name, body.lora_path)
                await self._engine.call(lambda engine: engine.add_adapter(key, checked.load(engine.model)))
            except Refused as refusal:
                raise ApiError(400, str(refusal), "lora_path") from None
            self._models[name] = replace(checked.served, adapter=key)
            if replaced:
                await self._engine.call(lambda engine: engine.remove_adapter(replaced))

    async def unload(self, name: str) -> None:
        """Removes an adapter. The requests that were under way still get their replies."""
        async with self._changing:
            key = self._adapter(name)
            del self._models[name]
            await self._engine.call(lambda engine: engine.remove_adapter(key))

    def _adapter(self, name: str) -> str:
        """Returns the name under which the engine has a model's adapter. Raises `ApiError` for the base."""
        key = self.get(name).adapter
        if key is None:
            raise ApiError(400, f'"{name}" is the base model, and not an adapter.', "lora_name")
        return key
