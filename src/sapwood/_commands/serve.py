"""`sapwood serve`: answers OpenAI's API for a run or a model, or for several that share a base."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sapwood._config.load import Argument
from sapwood._config.schema import Config
from sapwood._console import say
from sapwood._process import command_settings
from sapwood._results.exporting import export_if_needed
from sapwood._runtime.stop import StopRequest
from sapwood._server.app import create_app
from sapwood._server.engine_loop import EngineLoop
from sapwood._server.listener import KEY_VARIABLE, Listener
from sapwood._setup.serving import AdapterFolder, ServingSetup
from sapwood._setup.shared_base import Target


@command_settings()
def serve(
    models: Sequence[tuple[Config, Path | None]],
    overrides: Sequence[Argument],
    host: str,
    port: int,
    allow_adapters: Path | None,
    on_ready: Callable[[str], None],
    stop: threading.Event,
) -> None:
    """Serves the `models`, each a config and its run, until a signal comes or `stop` is set.

    The engine works on the calling thread, which has loaded the weights and so already has PyTorch's pool of threads.
    """
    targets = [Target(config, run) for config, run in models]
    adapter_folder = AdapterFolder(allow_adapters, overrides) if allow_adapters else None
    with ExitStack() as stack:
        listener = stack.enter_context(Listener(host, port, os.environ.get(KEY_VARIABLE, "").strip() or None))
        if len(targets) > 1 or adapter_folder:
            setup = ServingSetup.sharing(targets)
        else:
            exported = stack.enter_context(export_if_needed(targets[0].config, targets[0].run, step=None))
            setup = ServingSetup.alone(targets[0], exported)
        engine = EngineLoop(setup.engine())
        find_adapter = partial(adapter_folder.find, setup) if adapter_folder else None
        app = create_app(engine, setup.models, listener.guard, find_adapter)

        stop_request = stack.enter_context(StopRequest(is_announced=False))
        http_thread = stack.enter_context(listener.serving(app))
        say(f"Serving {', '.join(model.id for model in setup.models)} at {listener.url}. Ctrl-C stops it.")
        on_ready(listener.url)
        engine.run(lambda: bool(stop_request.signal) or stop.is_set() or not http_thread.is_alive())
