"""The daemon, which keeps the actual processes in line with the wanted ones."""

import sys

# asyncio loads OpenSSL for its own TLS, which the dispatcher never uses. Hidden from it for a
# moment, `ssl` costs its 5 MiB only once a server's client library imports it.
if "ssl" not in sys.modules:
    sys.modules["ssl"] = None  # type: ignore[assignment]
    try:
        import asyncio  # noqa: F401
    finally:
        del sys.modules["ssl"]
