"""Who may ask: this machine's own programs and the page, or whoever has the token."""

import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bier_jax.errors import UserError

_TOKEN = re.compile(r"[!-~]{16,}")
_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.]+))(?::\d*)?")
_MAKE_TOKEN = "python -c 'import secrets; print(secrets.token_urlsafe())'"
_SAFE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "private, no-cache",
}


def is_loopback(host: str) -> bool:
    """No name is looked up: another that leads here today may be anybody's."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_exposure(host: str, token: str | None) -> None:
    """Refuses to listen beyond this machine without a token, or anywhere with a weak one."""
    if token is None and not is_loopback(host):
        raise UserError(
            f"Other machines can reach '{host}', so the server needs a token. "
            f"Set BIER_TOKEN to a secret, such as from: {_MAKE_TOKEN}"
        )
    if token is not None and not _TOKEN.fullmatch(token):
        raise UserError(
            "The token must be 16 or more ASCII letters, digits or signs, with no space. "
            f"Make one with: {_MAKE_TOKEN}"
        )


class Guard:
    """Turns a request away before its body is read. The `public` paths need no token."""

    def __init__(self, app: ASGIApp, token: str | None, public: Collection[str]) -> None:
        self._app, self._token, self._public = app, token, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SAFE_HEADERS)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send_safely)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._token is None:
            return _refusal_of_strangers(headers)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        knows = hmac.compare_digest(given.strip().encode(), self._token.encode())
        if (knows and scheme.lower() == "bearer") or scope["path"] in self._public:
            return None
        detail = "Give this server's token in the header 'Authorization: Bearer TOKEN'."
        return JSONResponse({"detail": detail}, 401, {"www-authenticate": "Bearer"})


def _refusal_of_strangers(headers: Headers) -> Response | None:
    """Any web site can send a browser here, and can point a name of its own at this machine."""
    host = headers.get("host", "").lower()
    name = _HOST.fullmatch(host)
    if not (name and is_loopback(name[1] or name[2])):
        detail = (
            "The Host header must be localhost or a loopback address. "
            "To serve under another name, set BIER_TOKEN."
        )
        return JSONResponse({"detail": detail}, 400)
    if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        return JSONResponse({"detail": "Pages of other sites may not use this server."}, 403)
    return None
