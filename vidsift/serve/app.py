"""The ASGI application: the routing table, request parsing and error responses."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from core_jax.errors import UserError
from vidsift.serve import routes
from vidsift.serve.reviewing import VerdictConflictError
from vidsift.serve.security import SecurityMiddleware
from vidsift.serve.video_resolver import VideoNotFoundError
from vidsift.serve.workspace import Workspace

STATIC_DIRECTORY = Path(__file__).parent / "static"
REPORT_STYLESHEET_PATH = Path(__file__).parents[1] / "report" / "style.css"
# Each queue has its own limit on concurrent requests, so a verdict never waits for a transcode.
MAX_CONCURRENCY_BY_QUEUE = {"fast": 8, "probe": 4, "thumbnail": 2, "transcode": 2, "model": 3}
# Any other `UserError` has the status 400.
_STATUS_BY_ERROR_CLASS = {
    VerdictConflictError: HTTPStatus.CONFLICT,
    VideoNotFoundError: HTTPStatus.NOT_FOUND,
}

logger = logging.getLogger(__name__)


class RouteSpec(NamedTuple):
    """One entry of the routing table.

    Attributes:
        method: "GET" or "POST".
        path: The URL's path.
        handler: Takes the workspace and a `request`, whose annotation is the model that validates
            the request's fields. It runs in a worker thread, and returns a `Response` or a value
            that is sent as JSON.
        queue: A key of `MAX_CONCURRENCY_BY_QUEUE`.
    """

    method: str
    path: str
    handler: Callable[[Workspace, Any], Any]
    queue: str


ROUTES = [
    RouteSpec("GET", "/api/overview", routes.get_overview, "fast"),
    RouteSpec("GET", "/api/videos", routes.list_videos, "fast"),
    RouteSpec("GET", "/api/video", routes.get_video_metadata, "probe"),
    RouteSpec("GET", "/media/file", routes.get_video_file, "probe"),
    RouteSpec("GET", "/media/piece", routes.get_video_segment, "transcode"),
    RouteSpec("GET", "/media/frame", routes.get_thumbnail, "thumbnail"),
    RouteSpec("POST", "/media/clip", routes.export_clip, "transcode"),
    RouteSpec("GET", "/api/library", routes.get_indexing_progress, "fast"),
    RouteSpec("POST", "/api/library", routes.start_indexing, "fast"),
    RouteSpec("POST", "/api/search", routes.search_moments, "model"),
    RouteSpec("POST", "/api/curves", routes.compute_query_curves, "model"),
    RouteSpec("POST", "/api/ask", routes.answer_question, "model"),
    RouteSpec("GET", "/api/review", routes.get_review_state, "fast"),
    RouteSpec("GET", "/api/verdicts", routes.list_verdicts, "fast"),
    RouteSpec("POST", "/api/verdict", routes.save_verdict, "fast"),
    RouteSpec("POST", "/api/retrain", routes.plan_retraining, "fast"),
    RouteSpec("GET", "/api/labels", routes.list_labels, "fast"),
    RouteSpec("POST", "/api/labels/add", routes.add_label, "fast"),
    RouteSpec("POST", "/api/labels/remove", routes.remove_label, "fast"),
    RouteSpec("POST", "/api/labels/restore", routes.restore_label, "fast"),
    RouteSpec("GET", "/api/errors", routes.list_predictions, "fast"),
]


def create_app(workspace: Workspace, token: str) -> ASGIApp:
    """Returns the application, wrapped in `SecurityMiddleware`.

    Args:
        workspace: The videos, runs and labels to serve. It is closed when the application stops.
        token: The secret that every request must present.
    """
    semaphores = {
        queue: asyncio.Semaphore(limit) for queue, limit in MAX_CONCURRENCY_BY_QUEUE.items()
    }

    @contextlib.asynccontextmanager
    async def manage_lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        workspace.close()

    app_routes: list[BaseRoute] = [
        Route("/", lambda _: FileResponse(STATIC_DIRECTORY / "index.html")),
        Route("/static/report.css", lambda _: FileResponse(REPORT_STYLESHEET_PATH)),
        Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
        *(_create_route(spec, workspace, semaphores[spec.queue]) for spec in ROUTES),
    ]
    return SecurityMiddleware(Starlette(routes=app_routes, lifespan=manage_lifespan), token)


def _create_route(spec: RouteSpec, workspace: Workspace, semaphore: asyncio.Semaphore) -> Route:
    """Returns a route that validates a request, then runs the handler under `semaphore`."""
    request_class = get_type_hints(spec.handler)["request"]

    async def handle_request(http_request: Request) -> Response:
        try:
            request = request_class.parse_fields(await _read_fields(http_request))
            async with semaphore:
                # Slow work is skipped if the browser canceled the request while it was queued.
                if spec.queue != "fast" and await http_request.is_disconnected():
                    return Response(status_code=HTTPStatus.NO_CONTENT)
                result = await run_in_threadpool(spec.handler, workspace, request)
        except UserError as error:
            status = _STATUS_BY_ERROR_CLASS.get(type(error), HTTPStatus.BAD_REQUEST)
            return _create_error_response(str(error), status)
        except OSError as error:
            return _create_error_response(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)
        except Exception as error:
            logger.exception("%s %s failed", spec.method, spec.path)
            message = f"unexpected error: {error!r}"
            return _create_error_response(message, HTTPStatus.INTERNAL_SERVER_ERROR)
        if isinstance(result, Response):
            return result
        # JSONResponse cannot encode the surrogates of a path that is not UTF-8.
        return Response(json.dumps(result, allow_nan=False), media_type="application/json")

    return Route(spec.path, handle_request, methods=[spec.method])


async def _read_fields(http_request: Request) -> Any:
    """Returns the parsed JSON body of a POST request, or the query parameters of any other."""
    if http_request.method != "POST":
        return http_request.query_params
    try:
        return json.loads(await http_request.body())
    except ValueError, RecursionError:
        raise UserError("the request body is not valid JSON") from None


def _create_error_response(message: str, status: HTTPStatus) -> Response:
    return PlainTextResponse(message.encode(errors="replace"), status)
