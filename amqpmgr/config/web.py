"""The [web] section."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from amqpmgr.config import kinds
from amqpmgr.config.keys import Settings, key
from amqpmgr.config.value import Value


def _public_url(value: Value) -> str:
    parts = urlsplit(value.text)
    if parts.scheme not in ("http", "https") or not parts.hostname or set(value.text) & set("@?#"):
        raise ValueError("expected an address such as https://ops.example.com/queues/")
    return value.text.rstrip("/") + "/"


def _token(value: Value) -> str:
    if not value.text.isascii() or not value.text.isprintable() or " " in value.text:
        raise ValueError("a token is ASCII text with no space")
    return value.text


@dataclass(frozen=True, kw_only=True)
class Web(Settings):
    enabled: bool = key(kinds.boolean, True, "Run the console with the daemon.")
    host: str = key(kinds.host, "127.0.0.1", "The address to listen on.")
    port: int = key(kinds.integer(0, 65535), 7865, "The port; 0 for any that is free.")
    url: str | None = key(_public_url, None, "The address that browsers use, if behind a proxy.")
    user: str | None = key(kinds.text, None, "The user who signs in with `password`.")
    password: str | None = key(
        kinds.text, None, "Plain, or the output of `amqpmgr web --hash-password`.", secret=True
    )
    token: str | None = key(
        _token, None, "Gives full access. Generated if there is no `password` either.", secret=True
    )
    read_token: str | None = key(
        _token, None, "Can look, and change nothing. Generated if unset.", secret=True
    )
