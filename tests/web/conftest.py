import http.client
import json
import shutil
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.scripts import READY_AT_ONCE

CONFIG = """
    [defaults]
    command = ./child
    program_group = shop
    [consumer:mail]
    queueName = mail
    numprocs = 2
    [consumer:orders]
    queueName = orders
"""


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Console:
    """A plain HTTP client for the console of an instance."""

    def __init__(self, mgr):
        self.link = mgr.cli("web", "--link").stdout.strip()
        self.url, _, self.token = self.link.partition("login?token=")
        self.read_token = mgr.read("state/web.read-token").strip()

    def send(self, method, path, body=None, token=None, headers=None):
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        connection.request(
            method, path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        with connection.getresponse() as response:
            is_stream = (
                "/logtail" in path or response.headers["Content-Type"] == "text/event-stream"
            )
            text = "" if is_stream and response.status == 200 else response.read().decode()
        connection.close()
        return Answer(response.status, response.headers, text)

    def get(self, path):
        return self.send("GET", path, token=self.token)

    def post(self, path, **body):
        return self.send("POST", path, body, self.token)


@pytest.fixture
def start_console(mgr):
    def start(config=CONFIG, web="port = 0", code=0):
        mgr.script("child", f"echo hello from $AMQPMGR_PROCESS\n{READY_AT_ONCE}")
        mgr.start(f"{config}\n[web]\n{web}", code=code)
        return Console(mgr)

    return start


@pytest.fixture
def console(start_console):
    return start_console()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    path = shutil.which("chromium")
    assert path, "chromium is not installed"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, complaints = context.new_page(), []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda m: "Content Security" in m.text and complaints.append(m.text))
        yield page
    assert complaints == []
