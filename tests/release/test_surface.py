"""Every command, flag, key, request and Python name of the release is still there.

requests.json lists the socket commands, routes and XML-RPC methods, and a real daemon is asked
for each. A `?` marks an optional parameter.
"""

import copy
import json
import socket
import xmlrpc.client

import pytest

from tests.release import shop, surface
from tests.release.samples import changes, sample, shape_changes
from tests.support.console import Console

RELEASED = sample("surface.json")
REQUESTS = sample("requests.json")
UNKNOWN = "zzzz"
INCORRECT_PARAMETERS = 2


def test_commands_keys_and_python_names_only_grow():
    assert surface.breaks(RELEASED, surface.describe()) == []


def test_a_removal_a_new_default_and_a_new_requirement_are_breaks():
    today = copy.deepcopy(RELEASED)
    del today["amqpmgr dead retry"]
    today["[consumer]"]["offers"].remove("retries = 3")
    today["[consumer]"]["offers"] += ["retries = 5", "breaker = 0"]
    today["Client.cancel()"]["requires"] = ["queue", "reason"]
    today["AsyncClient"] = {"offers": [], "requires": ["url"]}
    assert surface.breaks(RELEASED, today) == [
        "amqpmgr dead retry is gone",
        "[consumer] no longer offers retries = 3",
        "Client.cancel() now requires reason",
    ]


def test_a_lost_field_and_another_value_or_type_are_changes():
    released = {"gone": 1, "list": [{"count": 1, "on": True}], "unset": None}
    today = {"list": [{"count": 2.0, "on": 1, "new": 1}, {}], "unset": "set"}
    assert changes(released, today) == [
        "/gone is gone",
        "/list had 1 items, and has 2",
        "/list/0/count was 1, and is 2.0",
        "/list/0/on was True, and is 1",
        "/unset was None, and is 'set'",
    ]
    assert shape_changes(released, today) == ["/gone is gone", "/list/0/on was True, and is 1"]


def test_the_socket_takes_every_command_and_argument(mgr, vhost):
    shop.start(mgr, vhost.section + shop.FLEET)

    def is_taken(command, argument):
        """The request ends with an unknown argument, so it is refused and nothing is done."""
        given = {argument: None} if argument else {}
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
            connection.connect(str(mgr.socket))
            request = {"command": command, **given, UNKNOWN: None}
            connection.sendall(json.dumps(request).encode() + b"\n")
            error = json.loads(answers.readline())["error"]
        return repr(UNKNOWN) in error and repr(argument) not in error

    wanted = [(c, a) for c, arguments in REQUESTS["socket"].items() for a in ["", *arguments]]
    wanted += [("status", name) for name in ("node", "fleet", "for", "progress")]
    invented = [("status", "colour"), ("dead count", "")]
    assert [pair for pair in (*wanted, *invented) if not is_taken(*pair)] == invented


@pytest.fixture
def console(mgr):
    mgr.start("[consumer:w]\ncommand = sleep 600\nstartsecs = 0\n[web]\nport = 0")
    return Console(mgr)


def test_the_console_has_every_route(console):
    def is_served(method, path):
        """No route takes PATCH, and the refusal lists the methods that the route does take."""
        answer = console.send("PATCH", path.format(name="w", stream="stdout"), token=console.token)
        return method in answer.headers.get("Allow", "").split(",")

    wanted = [(method, path) for path, methods in REQUESTS["http"].items() for method in methods]
    invented = [("GET", "/api/colour"), ("POST", "/metrics")]
    assert [route for route in (*wanted, *invented) if not is_served(*route)] == invented


def test_xml_rpc_has_every_method_with_its_parameters(console):
    def call(method, *values):
        request = xmlrpc.client.dumps(values, method)
        return xmlrpc.client.loads(console.send("POST", "/RPC2", request, console.token).text)[0][0]

    def is_taken(method, parameters):
        values = {"name": UNKNOWN, "signal": "CONT", "wait": True, "calls": []}
        try:
            call(method, *(values.get(name.rstrip("?"), 0) for name in parameters))
        except xmlrpc.client.Fault as fault:
            return fault.faultCode != INCORRECT_PARAMETERS
        return True

    assert set(REQUESTS["xmlrpc"]) - set(call("system.listMethods")) == set()
    wanted = [
        (method, given)
        for method, parameters in REQUESTS["xmlrpc"].items()
        if parameters  # those without any include shutdown
        for given in (parameters, [name for name in parameters if not name.endswith("?")])
    ]
    invented = [("supervisor.getProcessInfo", ["name", "wait"])]
    assert [each for each in (*wanted, *invented) if not is_taken(*each)] == invented
