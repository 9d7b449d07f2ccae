"""The plan of a reload: the least that makes the pools match a new config."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from amqpmgr.dispatcher.deploy.plan import needing_new_daemon, plan, surplus
from tests.unit.supervision import Supervised, config_of


def program(name="a", **keys):
    keys = {"command": "true", "queueName": "q", "numprocs": 2} | keys
    return f"[consumer:{name}]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())


@pytest.fixture
def running():
    """Gives a function that starts every process of a config, and returns the table."""
    with ExitStack() as stack:

        def start(text):
            supervised = stack.enter_context(Supervised(text))
            supervised.table.start(list(supervised.table.processes), "test")
            supervised.loop.advance(2)
            return supervised.table

        yield start


def lines(table, text):
    return [line for step in plan(table.all_pools(), config_of(text)) for line in step.describe()]


def sizes(table, text):
    return [(step.queues, step.size) for step in plan(table.all_pools(), config_of(text))]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (program(), []),
        (program(numprocs=5), ["scale a: 2 -> 5"]),
        (program(numprocs=0), ["scale a: 2 -> 0"]),
        (program(command="false"), ["restart a: 2 to replace (command)"]),
        (program(environment="A=1"), ["restart a: 2 to replace (environment)"]),
        (program(queueName="r"), ["restart a: 2 to replace (queueName)"]),
        (program(stopwaitsecs=1), ["update a in place (stopwaitsecs)"]),
        (
            program(command="false", numprocs=1),
            ["scale a: 2 -> 1", "restart a: 1 to replace (command)"],
        ),
        (program() + program("b"), ["add b on q: start 2"]),
        (program() + program("b", autostart="no"), ["add b on q: 2, not started"]),
        (program() + "[consumer:b]\ncommand = true", ["add b: start 1"]),
        (program("b"), ["add b on q: start 2", "remove a: stop 2"]),
    ],
    ids=lambda value: "; ".join(value) if isinstance(value, list) else "",
)
def test_a_change_costs_no_more_than_it_must(running, new, expected):
    assert lines(running(program()), new) == expected


def test_a_step_tells_its_group_and_its_growth(running):
    steps = plan(running(program()).all_pools(), config_of(program("b", numprocs=3)))
    assert [(step.prefix, step.growth) for step in steps] == [("b", 3), ("a", -2)]


def test_a_size_that_an_operator_chose_stays_until_the_count_in_the_config_changes(running):
    table = running(program())
    table.scale(*table.all_pools(), 4, "test")
    assert lines(table, program()) == []
    assert sizes(table, program(command="false")) == [(("q",), 4)]
    assert lines(table, program(numprocs=3)) == ["scale a: 4 -> 3"]


@pytest.mark.parametrize(("least", "most", "size"), [(1, 8, 4), (1, 9, 4), (6, 9, 6), (1, 3, 3)])
def test_an_autoscaled_pool_is_only_brought_within_its_bounds(running, least, most, size):
    table = running(program(minprocs=1, maxprocs=8))
    table.scale(*table.all_pools(), 4, "test")
    assert sizes(table, program(minprocs=least, maxprocs=most)) == [(("q",), size)]


def test_the_highest_indexes_leave_first(running):
    table = running(program(numprocs=4))
    (pool,) = table.all_pools()
    table.retire(table.listed()[:1], "test")
    table.add_members(pool, 1)  # it takes index 0, though it is the newest
    assert [member.index for member in surplus(pool, 2)] == [2, 3]


def test_a_stopped_process_needs_no_restart(running):
    table = running(program())
    table.stop(table.listed()[:1], "test")
    assert lines(table, program(command="false")) == ["restart a: 1 to replace (command)"]


def test_what_a_child_runs_counts_and_not_what_its_pool_was_last_given(running):
    """That is how things stand after a restart that failed, or after an adoption."""
    table, new = running(program()), program(command="false")
    (pool,) = table.all_pools()
    pool.program = config_of(new).programs["a"]
    for member in pool.members.values():
        member.launch = config_of(new).launch(pool.program, pool.queues, member.index)
    assert lines(table, new) == ["restart a: 2 to replace (older settings)"]


def test_duplicates_come_and_go_without_touching_the_others(running):
    table = running(program(duplicate=3))
    assert "add a on q_3: start 2" in lines(table, program(duplicate=4))
    assert "remove a on q_2: stop 2" in lines(table, program(duplicate=2))
    for count in (2, 4):
        steps = plan(table.all_pools(), config_of(program(duplicate=count)))
        assert not any(step.outdated for step in steps)


def test_a_pool_whose_queues_changed_is_rolled_onto_the_new_ones(running):
    table = running(program())
    moved, added = plan(table.all_pools(), config_of(program(duplicate=2)))
    assert (moved.pool, moved.queues, moved.outdated) == (*table.all_pools(), ("q_0",), 2)
    assert (added.pool, added.queues) == (None, ("q_1",))


def test_a_pool_from_a_hand_edit_keeps_its_size_and_goes_with_its_program(running):
    table = running(program())
    table.add_running(table.add_pool(table.pools["a"][0].program, ("x",), None), 3, "test")
    assert sizes(table, program(numprocs=1)) == [(("q",), 1), (("x",), 3)]
    assert sizes(table, program(queueName="r")) == [(("x",), 3), (("r",), 2)]
    assert "remove a on x: stop 3" in lines(table, program("b"))


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("", []),
        (program("b"), []),
        ("[amqp]\nport = 1", ["[amqp] port"]),
        ("[amqp]", ["[amqp]"]),
        ("[web]\nenabled = no\n[redis]\nport = 1", ["[redis] port", "[web] enabled"]),
    ],
)
def test_what_only_a_new_daemon_applies(section, expected):
    old, new = config_of(program()), config_of(program() + section)
    assert needing_new_daemon(old, new) == expected


def test_only_a_new_daemon_opens_another_of_supervisors_servers():
    old = config_of(program())
    new = replace(old, http_servers=(object(),))
    assert needing_new_daemon(old, new) == ["Supervisor's HTTP servers"]
