"""The HTTP API. A change takes the arguments of the socket command of the same name."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from amqpmgr import admin
from amqpmgr.config.formatting import without_arguments
from amqpmgr.config.kinds import checked_integer
from amqpmgr.control.logs import MAX_LINES
from amqpmgr.control.protocol import encode, failure
from amqpmgr.util.errors import Error, UsageError
from amqpmgr.web.guard import USER, has_session_ended, requester
from amqpmgr.web.history import SPANS
from amqpmgr.web.live import stream
from amqpmgr.web.logs import LogView
from amqpmgr.web.site import SITE, daemon_for, live_for

CHANGES = ("start", "stop", "restart", "copy", "scale", "signal", "reload", "shutdown", "cron run")
_PROGRESS_TYPE = "application/x-ndjson"

routes = web.RouteTableDef()


@routes.get("/api/status")
async def status(request: web.Request) -> web.Response:
    return await _relay(request, "status", targets=request.query.getall("target", ["all"]))


@routes.get("/api/events")
async def events(request: web.Request) -> web.Response:
    limit, after = _number(request, "limit", 100, 10**6), _number(request, "after", 0, 10**17)
    return await _relay(request, "events", limit=limit, after=after)


@routes.get("/api/settings")
async def settings(request: web.Request) -> web.Response:
    program = request.query.get("program")
    answer = await daemon_for(request).query("settings", program=program, **_where(request))
    if not request[USER].may_change:
        of_nodes = (outcome["result"] for outcome in answer.get("nodes", ()) if outcome["ok"])
        for result in of_nodes if "nodes" in answer else [answer]:
            result["settings"] = list(map(without_arguments, result["settings"]))
    return web.json_response(answer)


@routes.get("/api/plan")
async def plan(request: web.Request) -> web.Response:
    return await _relay(request, "reload", dry_run=True)


@routes.get("/api/nodes")
async def nodes(request: web.Request) -> web.Response:
    return web.json_response(await request.app[SITE].daemon.query("nodes"))


@routes.post("/api/nodes/forget")
async def forget_node(request: web.Request) -> web.Response:
    if not (name := (await _arguments(request)).get("name")):
        raise UsageError('name the node, as in {"name": "web2"}')
    await request.app[SITE].daemon.call("nodes", {"forget": name}, requester(request))
    return web.json_response({"ok": True, "result": {"done": f"forgot {name}"}})


@routes.get("/api/history")
async def history(request: web.Request) -> web.Response:
    _refuse_other_nodes(request)
    span = SPANS.get(request.query.get("span", "hour"))
    if not span or "program" not in request.query:
        raise UsageError("name a program, and span=hour or span=day")
    buckets = request.app[SITE].history.read(request.query["program"], span, time.time())
    return web.json_response({"step": span.step, "buckets": buckets})


@routes.get("/api/health")
async def health(request: web.Request) -> web.Response:
    _refuse_other_nodes(request)
    return web.json_response(await request.app[SITE].health.report())


@routes.get("/api/logs")
async def logs(request: web.Request) -> web.StreamResponse:
    if _where(request):
        raise UsageError("logs are read from one node at a time")
    target, own = request.query.get("target"), request.query.get("own")
    count = _number(request, "lines", 200, MAX_LINES)
    view = LogView(request.app[SITE], daemon_for(request), target, own, count)
    lines = await view.last_lines()
    if "follow" in request.query:
        return await stream(request, view.events(lines), has_session_ended)
    return web.json_response({"lines": lines})


@routes.get("/api/live")
async def live(request: web.Request) -> web.StreamResponse:
    events = live_for(request).events("pieces" in request.query)
    return await stream(request, events, has_session_ended)


@routes.post("/api/daemon/start")
async def start_daemon(request: web.Request) -> web.Response:
    _refuse_other_nodes(request)
    if await _arguments(request):
        raise UsageError("it takes no arguments; a daemon starts only on this node")
    await request.app[SITE].daemon.start(requester(request))
    return web.json_response({"ok": True, "result": {}})


async def change(request: web.Request) -> web.StreamResponse:
    daemon, command = daemon_for(request), _command_of(request)
    arguments, by = await _arguments(request), requester(request)
    for name in request.query.keys() - {"node", "fleet"}:
        raise UsageError(f"{name[:40]!r} belongs in the body; the query takes only node or fleet")
    if request.query and arguments.keys() & {"node", "fleet"}:
        raise UsageError("give node or fleet in the query or in the body, not in both")
    arguments |= _where(request)
    # Shielded, so that it is carried out even if its client has gone.
    if _PROGRESS_TYPE not in request.headers.get("Accept", ""):
        result = await asyncio.shield(daemon.call(command, arguments, by))
        return web.json_response({"ok": True, "result": result})
    response = web.StreamResponse(
        headers={"Content-Type": _PROGRESS_TYPE, "X-Accel-Buffering": "no"}
    )
    await response.prepare(request)

    async def send(**fields: object) -> None:
        with suppress(ConnectionError):
            await response.write(encode(**fields))

    try:
        work = daemon.call(command, arguments, by, lambda text: send(progress=text))
        await send(ok=True, result=await asyncio.shield(work))
    except Error as error:
        await send(**failure(error))
    return response


async def question(request: web.Request) -> web.Response:
    """One for a server, which may take longer to answer than the dispatcher does."""
    query, arguments = request.query, dict[str, object]()
    arguments |= {name: query[name] for name in ("queue", "name", "state") if name in query}
    if "id" in query:
        is_one = _command_of(request) == "jobs show"
        arguments |= {"id": query["id"]} if is_one else {"ids": query.getall("id")}
    if "limit" in query:
        arguments["limit"] = _number(request, "limit", 0, 10**6)
    for name in query.keys() & {"since", "before"}:
        try:
            arguments[name] = float(query[name])
        except ValueError:
            raise UsageError(f"{name} must be a Unix time") from None
    result = await daemon_for(request).call(_command_of(request), arguments | _where(request))
    return web.json_response(result)


for _command in (*CHANGES, *admin.CHANGES):
    routes.post(f"/api/{_command.replace(' ', '/')}")(change)
for _command in (*admin.QUESTIONS, "cron list"):
    routes.get(f"/api/{_command.replace(' ', '/')}")(question)


def _command_of(request: web.Request) -> str:
    return request.path.removeprefix("/api/").replace("/", " ")


async def _relay(request: web.Request, command: str, **arguments: object) -> web.Response:
    return web.json_response(
        await daemon_for(request).query(command, **arguments, **_where(request))
    )


def _where(request: web.Request) -> dict[str, Any]:
    """A mistake here would act on the wrong machine."""
    query = request.query
    nodes = query.getall("node", [])
    if len(nodes) > 1 or "" in nodes or query.get("fleet", "") not in ("", "1", "true"):
        raise UsageError("expected node=NAME, or fleet with no value")
    if nodes and "fleet" in query:
        raise UsageError("name a node or the fleet, not both")
    return {"fleet": True} if "fleet" in query else {}


def _refuse_other_nodes(request: web.Request) -> None:
    here = request.app[SITE].config.common.node
    if _where(request) or request.query.get("node", here) != here:
        raise UsageError(f"{request.path} is only for this node, {here}")


async def _arguments(request: web.Request) -> dict[str, Any]:
    try:
        arguments = json.loads(await request.read() or b"{}")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the body is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise UsageError('the body must be an object such as {"targets": ["mail"]}')
    return arguments


def _number(request: web.Request, name: str, default: int, highest: int) -> int:
    try:
        return checked_integer(request.query.get(name, str(default)), 0, highest)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
