"""The pages. All their links are relative, so they work under any prefix."""

import json
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from amqpmgr.config.formatting import without_arguments
from amqpmgr.jobs.model import STARTED, STATES
from amqpmgr.util.errors import Error, NoDaemonError
from amqpmgr.web.charts import charts, marks
from amqpmgr.web.guard import SESSION, USER
from amqpmgr.web.history import SPANS
from amqpmgr.web.overview import RenderedOverview
from amqpmgr.web.rendering import templates
from amqpmgr.web.site import SITE, daemon_for, live_for

_EVENTS_SHOWN = 500
_DEAD_LETTERS_SHOWN = 50
_BROKER_ROWS_SHOWN = 300
_OF_ANY_NODE = ("overview", "program", "missing", "events", "logs", "cron")

routes = web.RouteTableDef()


@routes.get("/")
async def overview(request: web.Request) -> web.Response:
    picture = RenderedOverview({}, {})
    with suppress(Error):  # the live stream says why
        picture = await live_for(request).picture()
    return render_page(request, "overview", picture=picture, is_away=not picture.pieces)


@routes.get("/program")
async def program(request: web.Request) -> web.Response:
    site, live, name = request.app[SITE], live_for(request), request.query.get("name", "")
    try:
        settings = (await live.daemon.query("settings", program=name))["settings"]
        picture = await live.picture()
    except NoDaemonError:
        return render_page(request, "missing", reason=None, is_away=True)
    except Error as error:
        return render_page(request, "missing", 404, reason=str(error))
    if not request[USER].may_change:
        settings = list(map(without_arguments, settings))
    keys = {setting["key"] for setting in settings}
    span, now = "day" if request.query.get("span") == "day" else "hour", time.time()
    buckets, decisions = [], []
    with suppress(Error):  # the rest of the page is still worth having
        buckets = site.history.read(name, SPANS[span], now)
        decisions = site.history.decisions(name, SPANS[span], now)
    shown = ["ready"] * ("queueName" in keys) + ["running"]
    if keys & {"function", "exec"} or any(bucket["rate"] is not None for bucket in buckets):
        shown += ["rate", "failure_rate", "handling_seconds"]
    drawn = {
        "charts": charts(buckets, SPANS[span], now, shown),
        "marks": marks(decisions, SPANS[span], now),
    }
    return render_page(
        request,
        "program",
        200,
        False,
        name=name,
        picture=picture,
        settings=settings,
        span=span,
        **drawn,
    )


@routes.get("/nodes")
async def nodes(request: web.Request) -> web.Response:
    site = request.app[SITE]
    try:
        found = await site.daemon.query("nodes")
        programs = (await site.daemon.query("programs"))["programs"]
    except Error as error:
        is_away = isinstance(error, NoDaemonError)
        return render_page(request, "nodes", is_away=is_away, trouble=str(error))
    return render_page(request, "nodes", trouble=None, found=found, programs=programs)


@routes.get("/dead")
async def dead(request: web.Request) -> web.Response:
    daemon, queue = request.app[SITE].daemon, request.query.get("queue")
    counts, found, trouble = {}, None, None
    try:
        counts = {
            q["name"]: q["dead"] for q in (await daemon.query("status"))["queues"] if q.get("dead")
        }
        if queue := queue or next(iter(counts), None):
            ids = request.query.getall("id", None)
            arguments = {"queue": queue, "ids": ids, "limit": _DEAD_LETTERS_SHOWN}
            found = await daemon.call("dead list", arguments)
            counts[queue] = found["total"]
    except Error as error:
        trouble = str(error)
    return render_page(request, "dead", queues=counts, queue=queue, found=found, trouble=trouble)


@routes.get("/broker")
async def broker(request: web.Request) -> web.Response:
    daemon = request.app[SITE].daemon
    try:
        values: dict[str, Any] = {
            "health": await daemon.call("broker health"),
            "trouble": None,
            "unknown": {},
        }
        for name in ("consumers", "connections", "policies"):
            try:
                values[name] = (await daemon.call(f"broker {name}"))[name]
            except NoDaemonError:
                raise
            except Error as error:  # with its statistics off, the broker lists only policies
                values[name], values["unknown"][name] = [], str(error)
    except NoDaemonError:
        return render_page(request, "broker", trouble=None, health=None, is_away=True)
    except Error as error:
        values = {"trouble": str(error)}
    return render_page(request, "broker", most=_BROKER_ROWS_SHOWN, **values)


@routes.get("/events")
async def events(request: web.Request) -> web.Response:
    try:
        found = (await daemon_for(request).query("events", limit=_EVENTS_SHOWN))["events"]
    except Error:
        return render_page(request, "events", events=[], is_away=True)
    return render_page(request, "events", events=found[::-1])


@routes.get("/logs")
async def logs(request: web.Request) -> web.Response:
    return render_page(
        request, "logs", own="error" if request.query.get("own") == "error" else "access"
    )


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    site = request.app[SITE]
    report = await site.health.report()
    return render_page(
        request, "health", report=report, config=site.config, is_away=not report["daemon"]
    )


@routes.get("/healthz")
async def healthz(request: web.Request) -> web.Response:
    try:
        await request.app[SITE].daemon.query("events", limit=0)
    except Error:
        return web.Response(status=503, text="down\n")
    return web.Response(text="ok\n")


def render_page(
    request: web.Request, page: str, status: int = 200, is_away: bool = False, **values: object
) -> web.Response:
    site = request.app[SITE]
    elsewhere = daemon_for(request).node if page in _OF_ANY_NODE else None
    html = templates.get_template(f"{page}.html").render(
        values,
        page=page,
        node=elsewhere or site.config.common.node,
        elsewhere=elsewhere,
        fleet=site.config.fleet.name,
        user=request[USER],
        csrf_token=site.credentials.csrf_token(request.get(SESSION, "")),
        now=round(time.monotonic(), 1),
        is_away=is_away,
    )
    return web.Response(text=html, status=status, content_type="text/html")


_SHOWN = 50
_RUNNING_SHOWN = 200
_PERIODS = {"10 minutes": 600, "hour": 3600, "day": 86400, "week": 7 * 86400}


@routes.get("/jobs")
async def jobs(request: web.Request) -> web.Response:
    query, daemon = request.query, request.app[SITE].daemon
    asked = {name: query.get(name, "").strip() for name in ("name", "state", "period")}
    search: dict[str, Any] = {"name": asked["name"], "state": asked["state"], "limit": _SHOWN}
    if asked["period"] in _PERIODS:
        search["since"] = time.time() - _PERIODS[asked["period"]]
    with suppress(KeyError, ValueError):
        search["before"] = float(query["before"])
    values: dict[str, Any] = {"asked": asked, "states": STATES, "periods": _PERIODS, "most": _SHOWN}
    try:
        values |= await daemon.call("jobs stats")
        values |= await daemon.call("jobs list", search)
        running = {"state": STARTED, "limit": _RUNNING_SHOWN}
        values["running"] = (await daemon.call("jobs list", running))["jobs"]
    except Error as error:
        return _failed(request, "jobs", error, **values)
    if asked["name"] and not values["jobs"]:
        with suppress(Error):  # it may be an id
            values["jobs"] = [(await daemon.call("jobs show", {"id": asked["name"]}))["job"]]
    return render_page(request, "jobs", trouble=None, clock=time.time(), **values)


@routes.get("/job")
async def job(request: web.Request) -> web.Response:
    try:
        asked = {"id": request.query.get("id", "")}
        found = (await request.app[SITE].daemon.call("jobs show", asked))["job"]
    except Error as error:
        return _failed(request, "job", error)
    result = json.dumps(found["result"], indent=2, ensure_ascii=False)
    return render_page(request, "job", trouble=None, job=found, result=result)


@routes.get("/cron")
async def cron(request: web.Request) -> web.Response:
    try:
        found = await daemon_for(request).call("cron list")
    except Error as error:
        return _failed(request, "cron", error)
    return render_page(request, "cron", trouble=None, clock=time.time(), **found)


def _failed(request: web.Request, page: str, error: Error, **values: Any) -> web.Response:
    is_away = isinstance(error, NoDaemonError)
    return render_page(request, page, is_away=is_away, trouble=str(error), **values)
