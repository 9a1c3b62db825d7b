"""Decides who may ask: those with the key if there is one, and on a loopback address no web page of another origin."""

import hmac
import ipaddress
from dataclasses import dataclass

from starlette.datastructures import Headers

from sapwood._server.errors import ApiError


@dataclass(frozen=True)
class Guard:
    """The checks of a request's headers, which come before its body is read."""

    key: str | None = None
    is_loopback: bool = True
    host: str = "localhost"  # the name that the operator gave for the address

    def check(self, headers: Headers, needs_key: bool = True) -> None:
        """Raises `ApiError` for a request that is to be refused."""
        if self.is_loopback:
            self._check_origin(headers)
        if self.key and needs_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
                raise ApiError(401, message, code="invalid_api_key")

    def _check_origin(self, headers: Headers) -> None:
        """Refuses what a browser sends for another site's page, even if its name now points at this machine."""
        host = headers.get("host", "localhost").lower()
        if not self._is_this_machine(host):
            raise ApiError(403, "This server answers only to localhost and loopback addresses, and not to that Host.")
        if any(origin.lower() != f"http://{host}" for origin in headers.getlist("origin")):
            raise ApiError(403, "This server refuses requests from web pages of other origins.")

    def _is_this_machine(self, host: str) -> bool:
        name, _, port = host.rpartition(":")
        if not port.isdecimal() or not name:
            name = host
        if name in ("localhost", self.host.lower()):
            return True
        try:
            return ipaddress.ip_address(name.removeprefix("[").removesuffix("]")).is_loopback
        except ValueError:
            return False
