"""Takes an address, and serves an application on it with uvicorn, on a thread of its own."""

import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from sapwood._errors import Refused, SapwoodError, first_line
from sapwood._server.guard import Guard

KEY_VARIABLE = "SAPWOOD_API_KEY"
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none is closed as it is reused
_SECONDS_TO_SHUT_DOWN = 3


class Listener:
    """A listening socket, with the guard for its address. Clients that connect before it is `serving` wait."""

    def __init__(self, host: str, port: int, key: str | None) -> None:
        """Takes the address. One that other machines could reach is refused, before it is bound, without a `key`."""
        if not 0 <= port < 2**16:
            raise Refused(f"--port takes a number from 0 to 65535, not {port}.")
        try:
            addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Refused(f'--host "{host}" isn\'t an address: {first_line(error)}.') from None
        family, _, _, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not is_loopback and not key:
            raise Refused(f"Other machines may reach {host}, so it needs a key. Set {KEY_VARIABLE} to a long secret.")
        self.guard = Guard(key, is_loopback, host)

        try:
            self._socket = socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else first_line(error)
            raise Refused(f"Can't listen on port {port} of {host}: {cause}. Choose another --port or --host.") from None
        # Connections inherit this. Without it, a small write may wait 40 ms for the one before to be acknowledged.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @property
    def url(self) -> str:
        """The base URL to give a client."""
        host, port, *_ = self._socket.getsockname()
        if ":" in host:
            host = f"[{host}]"
        return f"http://{host}:{port}/v1"

    @contextmanager
    def serving(self, app: ASGIApp) -> Iterator[threading.Thread]:
        """Serves the application while the block runs, and yields the thread that does. This can be done once."""
        config = uvicorn.Config(
            app,
            backlog=_BACKLOG,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SECONDS_TO_SHUT_DOWN,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self._socket],), name="sapwood-http", daemon=True)
        thread.start()
        try:
            while not server.started and thread.is_alive():
                thread.join(0.01)
            yield thread
            if not thread.is_alive():
                raise SapwoodError("The HTTP server has ended by itself.")
        finally:
            server.should_exit = True
            thread.join()
