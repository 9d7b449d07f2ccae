"""Stands before every route of the console: nobody gets in by default."""

import base64
import ipaddress
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from aiohttp import web

from amqpmgr.control.protocol import printable
from amqpmgr.web.credentials import User
from amqpmgr.web.site import SITE, Site

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# From 3.14, aiohttp warns of any key but a RequestKey. Earlier versions lack it and take any key.
if TYPE_CHECKING or hasattr(web, "RequestKey"):
    from aiohttp.web import RequestKey
else:
    from aiohttp.web import AppKey as RequestKey

USER = RequestKey("user", User)
SESSION = RequestKey("session", str)  # only for a browser that has signed in

_OPEN_PATHS = ("/login", "/healthz")
_UNGUESSABLE_LENGTH = 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Server": "amqpmgr",
}

log = logging.getLogger(__name__)


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    site = request.app[SITE]
    _refuse_strange_host(request, site)
    refuse_cross_site(request)
    if request.path in _OPEN_PATHS or request.path.startswith("/static/"):
        return await handler(request)
    if not (kind := await _identify(request, site)):
        if request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
            up, page = "../" * (request.path.count("/") - 1), request.raw_path[1:]
            raise web.HTTPSeeOther(f"{up}login" + (page and f"?next={quote(page, safe='')}"))
        raise web.HTTPUnauthorized(text="sign in first", headers={"WWW-Authenticate": "Bearer"})
    request[USER] = user = site.credentials.user(kind)
    # A page that is out of date must still be able to sign out. Other sites were refused above.
    if request.method not in ("GET", "HEAD") and request.path != "/logout":
        given = request.headers.get("X-CSRF-Token", "")
        if SESSION in request and not site.credentials.is_csrf_token(given, request[SESSION]):
            raise web.HTTPForbidden(text="the page is out of date; reload it")
        # XML-RPC reads by POST too, so it decides for each method.
        if not user.may_change and request.path != "/RPC2":
            raise web.HTTPForbidden(text="this token can change nothing")
    return await handler(request)


async def add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def has_session_ended(request: web.Request) -> bool:
    """For a stream, which may outlast the session that opened it."""
    return SESSION in request and not request.app[SITE].credentials.kind_of_session(
        request[SESSION]
    )


def requester(request: web.Request) -> str:
    """For the access log."""
    return f"{request[USER].name} at {address(request)}"


def address(request: web.Request) -> str:
    peer = request.remote or "a Unix socket"
    # Anybody can write that header, so it stands beside the peer and never in its place.
    claimed = request.headers.get("X-Forwarded-For", "").rpartition(",")[2].strip()
    return f"{printable(claimed[:50])} via {peer}" if claimed not in ("", peer) else peer


async def authenticate_token(request: web.Request, token: str) -> str | None:
    site = request.app[SITE]
    # A long token needs no throttle, so a guesser cannot hold up those who have it.
    if len(token) >= _UNGUESSABLE_LENGTH and (kind := site.credentials.kind_of_token(token)):
        return kind
    return await site.throttle.attempt(
        str(request.remote), lambda: site.credentials.kind_of_token(token)
    )


async def authenticate_password(request: web.Request, user: str, password: str) -> str | None:
    """A token is a password too, for a client such as supervisorctl that knows nothing else."""
    site = request.app[SITE]

    def check() -> str | None:
        return site.credentials.kind_of_token(password) or site.credentials.kind_of_password(
            user, password
        )

    return await site.throttle.attempt(str(request.remote), check)


def basic_credentials(request: web.Request) -> tuple[str, str] | None:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            user, _, password = base64.b64decode(value).decode().partition(":")
            return user, password
    return None


def refuse_cross_site(request: web.Request) -> None:
    """A page elsewhere may link to one of ours, and do nothing else."""
    relation = request.headers.get("Sec-Fetch-Site")
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if relation == "same-origin" or is_link:
        return
    origin = request.headers.get("Origin")
    public = urlsplit(request.app[SITE].config.web.url or "").netloc
    is_foreign = origin and origin.partition("://")[2] not in {request.host, public} - {""}
    if is_foreign or relation in ("cross-site", "same-site"):
        raise web.HTTPForbidden(text="requests from other sites are refused")


async def _identify(request: web.Request, site: Site) -> str | None:
    session = request.cookies.get(site.credentials.cookie_name, "")
    if session and (kind := site.credentials.kind_of_session(session)):
        request[SESSION] = session
        return kind
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return await authenticate_token(request, token)
    login = basic_credentials(request)
    return await authenticate_password(request, *login) if login else None


def _refuse_strange_host(request: web.Request, site: Site) -> None:
    """DNS rebinding needs a name that the attacker owns, so an address is always safe."""
    settings = site.config.web
    with suppress(ValueError):
        name = urlsplit(f"//{request.host}").hostname or ""
        if name in ("localhost", settings.host.lower(), urlsplit(settings.url or "").hostname):
            return
        ipaddress.ip_address(name)
        return
    raise web.HTTPForbidden(text="unknown host name; to use it, set url in [web]")
