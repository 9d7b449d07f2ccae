import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit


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
