"""What an application logs appears in its process's log, in its own way if it has one."""

import re

import pytest

from tests.support.waiting import wait_for

APP = """
    import logging

    log = logging.getLogger(__name__)
    {at_import}

    def handle(message):
        {in_handler}
        log.debug("detail")
        log.info("news")
        log.error("trouble")
"""
OWN = "logging.basicConfig(level={!r}, format='own %(message)s')"


@pytest.mark.parametrize(
    ("at_import", "in_handler", "expected"),
    [
        ("", "", r"[\d:, -]+ INFO app: news\n[\d:, -]+ ERROR app: trouble\n"),
        ("logging.basicConfig(format='own %(message)s')", "", "own trouble\n"),
        (OWN.format("DEBUG"), "", "own detail\nown news\nown trouble\n"),
        ("", OWN.format("INFO"), "own news\nown trouble\n"),
        ("", OWN.format("ERROR"), "own trouble\n"),
    ],
    ids=["not configured", "at import", "verbose at import", "later", "quiet later"],
)
def test_the_log_of_a_function(mgr, broker, queue, start_worker, at_import, in_handler, expected):
    start_worker(APP.format(at_import=at_import, in_handler=in_handler))
    broker.publish(queue, "x")
    wait_for(lambda: "trouble" in mgr.log("w:0"))
    mgr.cli("shutdown")  # pika would have much to say about that
    assert re.fullmatch(expected, mgr.log("w:0"))
