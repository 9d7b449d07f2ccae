"""The pages of jobs and of cron."""

import json
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from amqpmgr.jobs.model import STARTED, STATES
from amqpmgr.util.errors import Error, NoDaemonError
from amqpmgr.web.pages import render_page
from amqpmgr.web.site import SITE, daemon_for

_SHOWN = 50
_RUNNING_SHOWN = 200
_PERIODS = {"10 minutes": 600, "hour": 3600, "day": 86400, "week": 7 * 86400}

routes = web.RouteTableDef()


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
        values |= await daemon.tell("jobs stats", None, {})
        values |= await daemon.tell("jobs list", None, search)
        running = {"state": STARTED, "limit": _RUNNING_SHOWN}
        values["running"] = (await daemon.tell("jobs list", None, running))["jobs"]
    except Error as error:
        return _failed(request, "jobs", error, **values)
    if asked["name"] and not values["jobs"]:
        with suppress(Error):  # it may be an id
            values["jobs"] = [(await daemon.tell("jobs show", None, {"id": asked["name"]}))["job"]]
    return render_page(request, "jobs", trouble=None, clock=time.time(), **values)


@routes.get("/job")
async def job(request: web.Request) -> web.Response:
    try:
        asked = {"id": request.query.get("id", "")}
        found = (await request.app[SITE].daemon.tell("jobs show", None, asked))["job"]
    except Error as error:
        return _failed(request, "job", error)
    result = json.dumps(found["result"], indent=2, ensure_ascii=False)
    return render_page(request, "job", trouble=None, job=found, result=result)


@routes.get("/cron")
async def cron(request: web.Request) -> web.Response:
    try:
        found = await daemon_for(request).tell("cron list", None, {})
    except Error as error:
        return _failed(request, "cron", error)
    return render_page(request, "cron", trouble=None, clock=time.time(), **found)


def _failed(request: web.Request, page: str, error: Error, **values: Any) -> web.Response:
    is_away = isinstance(error, NoDaemonError)
    return render_page(request, page, is_away=is_away, trouble=str(error), **values)
