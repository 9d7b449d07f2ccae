"""Builds the aiohttp applications from their routes and middleware."""

import logging
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from amqpmgr.config.supervisor.http_servers import HttpServer
from amqpmgr.control.protocol import failure
from amqpmgr.util.errors import Error, NoDaemonError, UsageError
from amqpmgr.web import api, login, metrics, pages
from amqpmgr.web.guard import add_headers, guard
from amqpmgr.web.rpc import routes as rpc
from amqpmgr.web.site import SITE, Site

MAX_REQUEST_SIZE = 256 * 1024
_ERROR_STATUSES = {UsageError: 400, NoDaemonError: 503}

log = logging.getLogger(__name__)


def console_app(site: Site) -> web.Application:
    app = _application(site)
    app.middlewares.append(guard)
    for module in (login, pages, api, metrics, rpc):
        app.add_routes(module.routes)
    app.router.add_static("/static", Path(__file__).with_name("static"))
    return app


def rpc_app(site: Site, server: HttpServer) -> web.Application:
    app = _application(site)
    app.middlewares.append(rpc.guard_for(server))
    app.add_routes(rpc.routes)
    return app


def _application(site: Site) -> web.Application:
    middlewares = [_errors_as_json, _refuse_oversized]
    app = web.Application(client_max_size=MAX_REQUEST_SIZE, middlewares=middlewares)
    app[SITE] = site
    app.on_response_prepare.append(add_headers)
    return app


@web.middleware
async def _refuse_oversized(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuses a body by its declared length. aiohttp would first read it up to the limit."""
    if (declared := request.content_length or 0) > MAX_REQUEST_SIZE:
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_SIZE, declared)
    return await handler(request)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Error as error:
        return web.json_response(failure(error), status=_ERROR_STATUSES.get(type(error), 409))
    except web.HTTPRequestEntityTooLarge:
        return _failure(f"a request may have at most {MAX_REQUEST_SIZE >> 10} KiB", 413)
    except web.HTTPError as error:
        if not request.path.startswith("/api/"):
            raise
        response = _failure(error.text or error.reason, error.status)
        response.headers.update({k: v for k, v in error.headers.items() if k != "Content-Type"})
        return response
    except (web.HTTPException, ConnectionError):
        raise
    except Exception:
        log.exception("%s %r failed unexpectedly", request.method, request.path)
        return _failure("internal error; see the error log", 500)


def _failure(message: str, status: int) -> web.Response:
    return web.json_response({"ok": False, "error": message}, status=status)
