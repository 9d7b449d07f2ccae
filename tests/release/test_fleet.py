"""The test plays a node of the release with that node's recorded messages."""

import itertools
import json
import time

import pytest

from tests.release import fleet_wire, shop
from tests.release.samples import changes, sample, shape_changes
from tests.support.waiting import wait_for

RELEASED = sample("fleet.json")
BEAT = RELEASED["beat"]


class RecordedNode:
    def __init__(self, vhost):
        self._vhost = vhost
        self._inbox = vhost.tap(fleet_wire.EXCHANGE, "all", BEAT["run"])
        self._numbers = itertools.count(1)

    def send(self, message, **fields):
        sender = {"node": BEAT["node"], "run": BEAT["run"]}
        stamp = {"number": next(self._numbers), "time": time.time()}
        self._vhost.publish(fleet_wire.encode(message | sender | stamp | fields))

    def receive(self, kind, field="kind"):
        """Beats until today's node sends a message of that kind which has that field."""

        def received():
            self.send(BEAT)
            messages = map(fleet_wire.decode, self._vhost.take(self._inbox))
            theirs = (message for message in messages if message["run"] != BEAT["run"])
            return next((m for m in theirs if m["kind"] == kind and field in m), None)

        return wait_for(received)


@pytest.fixture
def web1(mgr, vhost):
    mgr.start(vhost.section + shop.FLEET, "node = web2")
    wait_for(lambda: fleet_wire.EXCHANGE in str(vhost.topology()["exchanges"]))
    return RecordedNode(vhost)


def test_these_tests_sign_and_encode_as_the_release_does():
    assert fleet_wire.decode(RELEASED["request on the wire"]) == RELEASED["request"]
    assert fleet_wire.decode(fleet_wire.encode(BEAT)) == BEAT


def test_beats_are_understood_both_ways(mgr, web1):
    def node_if_it_leads():
        web1.send(BEAT)
        return [n for n in mgr.call("nodes")["nodes"] if n["leads"] and n["name"] == "web1"]

    (node,) = wait_for(node_if_it_leads)
    assert changes(BEAT["facts"] | {"state": "up"}, node) == []
    (cron,) = mgr.call("cron list")["crons"]
    assert cron["last_run"] == BEAT["work"]["crons"]["report"]["last_run"] > 0
    assert shape_changes(BEAT, web1.receive("beat")) == []


def test_a_request_of_the_release_is_carried_out_and_answered(mgr, web1):
    beat = web1.receive("beat")
    web1.send(RELEASED["request"], to=beat["run"], deadline=beat["clock"] + 60)
    reply = web1.receive("reply", "ok")
    assert shape_changes(RELEASED["reply"], reply) == []
    assert (reply["call"], reply["result"]["total"]) == (RELEASED["request"]["call"], 2)
    assert list(mgr.pids()) == ["mail:0", "mail:1"]


def test_a_request_has_the_form_of_the_release_and_its_reply_is_understood(mgr, web1):
    wait_for(lambda: web1.receive("beat") and len(mgr.call("nodes")["nodes"]) == 2)
    command = mgr.background("scale", "mail", 2, "--node", "web1", "--json")
    request = web1.receive("request")
    assert shape_changes(RELEASED["request"] | {"arguments": {}}, request) == []
    assert request["command"] == "scale"
    # The release refuses an argument that it does not know.
    assert request["arguments"].keys() == RELEASED["request"]["arguments"].keys()

    web1.send(RELEASED["reply"], to=request["run"], call=request["call"])
    output, errors = command.communicate()
    assert command.returncode == 0, errors
    assert changes(RELEASED["reply"]["result"], json.loads(output)) == []
