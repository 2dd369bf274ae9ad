"""The routes."""

import collections
import json
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from bier_jax import __version__
from bier_jax.errors import UserError, assignments
from bier_jax.server import queries, schema
from bier_jax.server.access import Guard
from bier_jax.server.latest import LatestGallery
from bier_jax.server.thumbnails import thumbnail

if TYPE_CHECKING:
    from bier_jax.gallery.snapshot import Gallery

_PAGE_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_LISTED_VALUES = 1000


def create_app(gallery: "Gallery", token: str | None = None) -> FastAPI:
    """An application that is ready to answer. With no token, it answers this machine alone."""
    app = FastAPI(
        title="BIER",
        summary="Search a gallery of images, and identify photos by it.",
        version=__version__,
        # These pages would load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        exception_handlers=dict.fromkeys(
            (UserError, RequestValidationError, ClientDisconnect), _explain
        ),
    )
    # `Guard` checks the token; this only puts it in the description.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    app.include_router(
        _routes(LatestGallery(gallery), queries.QueryReader(gallery.embedder)),
        dependencies=[*security, Depends(_options_once)],
        responses={"4XX": {"model": schema.Problem, "description": "A mistake in the request"}},
    )
    for path, (name, media_type) in _PAGE_FILES.items():
        app.add_route(path, _page_file(name, media_type), include_in_schema=False)
    app.add_middleware(Guard, token=token, public=_PAGE_FILES)
    return app


def _routes(latest: LatestGallery, read_query: queries.QueryReader) -> APIRouter:
    router = APIRouter(generate_unique_id_function=lambda route: route.name)
    model_id = latest.get().embedder.model_id

    def embedding_of(query: queries.Query) -> Response:
        return _json(
            {"query": query.name, "embedding": query.vector.tolist(), "model_id": model_id}
        )

    def entry_in(gallery: "Gallery", id: int) -> dict[str, Any]:
        if (entry := gallery.entry(id)) is None:
            raise HTTPException(404, f"The gallery has no image {id}.")
        return entry

    @router.post("/search", response_model=schema.Matches, openapi_extra=schema.QUERY_BODY)
    async def search(
        request: Request, options: Annotated[schema.SearchOptions, Query()]
    ) -> Response:
        """The gallery's images that are nearest to this one."""
        where = assignments(options.where, "where=", example="label=mug")
        settings: dict[str, Any] = options.model_dump() | {"where": where}
        name, vector = await read_query(request)
        [matches] = await run_in_threadpool(
            lambda: latest.get().search_vectors(vector[None], **settings)
        )
        return _json({"query": name, "matches": matches})

    @router.post("/identify", response_model=schema.Verdict, openapi_extra=schema.QUERY_BODY)
    async def identify(
        request: Request, options: Annotated[schema.IdentifyOptions, Query()]
    ) -> Response:
        """Which of the gallery's labels this image shows, or that it is unknown."""
        name, vector = await read_query(request)
        [verdict] = await run_in_threadpool(
            lambda: latest.get().identify_vectors(vector[None], **options.model_dump())
        )
        return _json({"query": name, **verdict})

    @router.post("/embed", response_model=schema.Embedding, openapi_extra=schema.QUERY_BODY)
    async def embed(request: Request, options: Annotated[schema.Options, Query()]) -> Response:
        """This image's vector."""
        return embedding_of(await read_query(request))

    @router.get("/health", response_model=schema.Health)
    def health() -> Response:
        """The state of the server and its gallery."""
        gallery = latest.get()
        state = {"status": "stale" if latest.fault else "ok", "detail": latest.fault}
        size = {"images": len(gallery), "labels": len(gallery.columns.get("label", ()))}
        model = {"model_id": model_id, "width": gallery.embedder.width}
        return _json(state | size | {"lowest_false_accept": gallery.lowest_false_accept} | model)

    @router.get("/columns", response_model=list[schema.Column])
    def columns() -> Response:
        """What `where` can filter by."""
        return _json(
            [
                {"name": name, "count": len(values), "values": values[:_LISTED_VALUES]}
                for name, values in latest.get().columns.items()
            ]
        )

    @router.get(
        "/images/{id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
    )
    def image(id: int, if_none_match: Annotated[str | None, Header()] = None) -> Response:
        """A small picture of the match that has this `id`."""
        entry = entry_in(latest.get(), id)
        return thumbnail(entry["path"], entry.get("box"), if_none_match)

    @router.get("/images/{id}/embedding", response_model=schema.Embedding)
    def image_embedding(id: int) -> Response:
        """The stored vector of the match that has this `id`, to search by."""
        gallery = latest.get()
        return embedding_of(queries.Query(entry_in(gallery, id)["path"], gallery.vector(id)))

    return router


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, as the command line prints it: a file's name need not be valid Unicode."""
    return Response(json.dumps(value), status, media_type="application/json")


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = resources.files(__package__).joinpath(name).read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return send


async def _options_once(request: Request) -> None:
    given = request.query_params.multi_items()
    for name, count in collections.Counter(name.replace("-", "_") for name, _ in given).items():
        if count > 1 and name != "where":
            raise UserError(f"{name} is given twice. Give it once.")


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        cause = "there is no such option" if fault["type"] == "extra_forbidden" else fault["msg"]
        return _json({"detail": f"{fault['loc'][-1]}: {cause}."}, 400)
    return _json({"detail": str(error)}, 400)
