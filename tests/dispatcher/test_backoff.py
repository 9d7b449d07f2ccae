import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.spawn.child import ExitInfo
from amqpmgr.dispatcher.supervisor.backoff import FailureCount, after_exit


def run(endings, **settings):
    program, failures, decisions = Program(**settings), FailureCount(), []
    for status, lifetime in endings:
        had_started = lifetime >= program.startsecs
        ending = ExitInfo(status, lifetime)
        decisions.append(
            after_exit(program, ending, had_started, failures, random.Random(failures[0]))
        )
        failures = decisions[-1].failures
    return decisions


@given(st.lists(st.tuples(st.sampled_from([0, 1, 255, -9, None]), st.floats(0, 100)), max_size=60))
def test_by_default_it_never_gives_up_and_waits_a_bounded_time(endings):
    for (status, lifetime), decision in zip(endings, run(endings), strict=True):
        if lifetime >= 1:
            assert (decision.state, decision.delay) == ("starting", 0)
        else:
            assert decision.state == "backoff"
            assert 0 < decision.delay < (1 if status == 0 else 30)


@pytest.mark.parametrize(("status", "cap"), [(0, 1), (255, 30)])
def test_a_ten_minute_outage_ends_within_the_cap(status, cap):
    delays = [decision.delay for decision in run([(status, 0.05)] * 2000)]
    assert sum(delays) > 600
    assert delays[0] <= 0.2
    assert cap * 0.45 <= min(delays[10:]) < max(delays) <= cap


def test_a_long_run_of_clean_exits_does_not_slow_the_first_crash():
    assert run([(0, 0.1)] * 50 + [(1, 0.1)])[-1].delay <= 0.2


@pytest.mark.parametrize(
    ("settings", "endings", "states"),
    [
        ({"autorestart": "false"}, [(1, 0.1)], ["exited"]),
        ({"autorestart": "unexpected"}, [(1, 5), (0, 5)], ["starting", "exited"]),
        (
            {"autorestart": "unexpected", "exitcodes": (2,)},
            [(0, 5), (2, 5)],
            ["starting", "exited"],
        ),
        ({"startretries": 2}, [(0, 0.1)] * 3, ["backoff", "backoff", "fatal"]),
        ({"startretries": 1}, [(1, 0.1), (1, 5), (1, 0.1)], ["backoff", "starting", "backoff"]),
        ({"startretries": 0, "startsecs": 0}, [(1, 0.1)] * 2, ["backoff", "backoff"]),
        ({"startsecs": 10}, [(1, 5), (1, 10)], ["backoff", "starting"]),
    ],
)
def test_the_rules(settings, endings, states):
    assert [decision.state for decision in run(endings, **settings)] == states


def test_crashes_are_a_loop_when_they_are_quick_or_close_together():
    assert run([(1, 0.1)])[-1].failures.is_loop(uptime=0)
    assert not run([(0, 0.1)] * 9)[-1].failures.is_loop(uptime=0)
    assert not run([(1, 5)] * 2)[-1].failures.is_loop(uptime=0)
    assert not run([(1, 60)] * 9)[-1].failures.is_loop(uptime=0)
    failures = run([(1, 5)] * 3)[-1].failures
    assert (failures.is_loop(uptime=5), failures.is_loop(uptime=31)) == (True, False)
