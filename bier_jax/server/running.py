"""Starting and stopping the server."""

import contextlib
import errno
import importlib
import logging
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bier_jax.errors import UserError

if TYPE_CHECKING:
    from bier_jax.gallery.snapshot import Gallery

logger = logging.getLogger(__name__)

_STOPPING_SECONDS = 10


def serve(
    open_gallery: Callable[[], "Gallery"],
    *,
    host: str,
    port: int,
    token: str | None,
    on_ready: Callable[[str], None],
) -> None:
    """Answers until it is stopped. The gallery opens last, so that a mistake shows at once."""
    try:
        for name in ("fastapi", "uvicorn", "python_multipart"):
            importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"Serving needs {error.name}. Install it with: pip install 'bier_jax[serve]'"
        ) from error
    from bier_jax.server.access import check_exposure

    token = token or os.environ.get("BIER_TOKEN") or None
    check_exposure(host, token)
    with listen(host, port) as listener:
        from bier_jax.server.app import create_app

        gallery = open_gallery()
        server = http_server(create_app(gallery, token))
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        with contextlib.suppress(KeyboardInterrupt):  # That is how a server is meant to end.
            logger.info("Ready, with %s images. Ctrl-C stops the server.", f"{len(gallery):,}")
            on_ready(url)
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UserError(f"There is no port {port}. Give one up to 65535, or 0 for any free one.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Give another --port.") from None
        raise UserError(f"Cannot listen: {error.strerror}. Check --host and --port.") from None
    # Or each answer's body would wait 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def http_server(app: Any) -> Any:
    """It logs no request, since a careless client may put the token in a URL."""
    import uvicorn

    return uvicorn.Server(
        uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_STOPPING_SECONDS,
        )
    )
