import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.autoscale.autoscaler import Demand, fair_shares
from amqpmgr.dispatcher.autoscale.sampler import Sample
from amqpmgr.dispatcher.autoscale.scaler import Scaler
from tests.watch.simulation import Simulation

either_way = pytest.mark.parametrize("reports", [True, False], ids=["reports", "plain"])


@either_way
def test_a_burst_is_met_within_two_seconds_and_given_back_after_the_wait(reports):
    run = Simulation(reports).run(5).publish(1000).run(120)
    assert run.sizes[6] > 1
    assert 10 <= max(run.sizes) <= 13  # 100 s of work, in 10 s
    assert run.wait_95 < 15
    assert run.sizes[70] == max(run.sizes)
    assert (run.sizes[-1], run.reversals()) == (1, 1)


@either_way
def test_a_second_burst_is_sized_from_the_measured_rate(reports):
    run = Simulation(reports).publish(1000).run(200).publish(1000).run(1)
    assert 9 <= run.sizes[-1] <= 11


@either_way
def test_regular_bursts_do_not_teach_it_to_stay_large(reports):
    run = Simulation(reports, target_wait=5, scale_down_after=5)
    for _ in range(10):
        run.publish(500).run(35)
    assert run.sizes[-1] == 1


@either_way
def test_a_backlog_that_clears_in_time_adds_nothing(reports):
    assert set(Simulation(reports, job=0.001).run(3).publish(3000).run(20).sizes) == {1}


@either_way
def test_a_ramp(reports):
    run = Simulation(reports).run(300, lambda second: second / 2)
    assert max(run.waits) < 10
    assert run.sizes[150] <= 12
    assert run.reversals() <= (0 if reports else 2)


def test_a_slow_wave_is_followed():
    run = Simulation(True).run(1200, lambda second: 70 - 60 * math.cos(second * math.tau / 600))
    assert (run.reversals(), min(run.sizes[500:700]) <= 3) == (3, True)
    assert run.wait_95 < 10


@either_way
def test_a_quick_wave_is_not(reports):
    run = Simulation(reports).run(600, lambda second: 70 - 60 * math.cos(second * math.tau / 40))
    assert run.reversals() <= (0 if reports else 6)
    assert run.wait_95 < 10


@either_way
def test_steady_load_does_not_flap(reports):
    run = Simulation(reports, job=1).run(1800, lambda _: 6)
    assert run.reversals(since=900) <= (0 if reports else 4)
    assert 7 <= run.sizes[-1] <= 10
    assert run.wait_95 < 10


def test_a_size_that_was_too_few_is_not_tried_again_soon():
    run = Simulation(False, job=1, most=4).run(900, lambda _: 2.5)
    assert run.reversals() <= 3


@either_way
def test_a_trickle_keeps_one_process(reports):
    run = Simulation(reports, least=0).run(600, lambda _: 0.2)
    assert set(run.sizes[10:]) == {1}


@either_way
def test_one_message_and_a_slow_boot_start_one_process(reports):
    run = Simulation(reports, least=0, boot=45).publish(1).run(200)
    assert max(run.sizes) == 1
    assert run.sizes[-1] == (0 if reports else 1)  # without reports, it may still be working


@either_way
def test_a_slow_boot_does_not_run_away(reports):
    run = Simulation(reports, boot=30).publish(1000).run(200)
    assert max(run.sizes[:30]) == 5
    assert (max(run.sizes) <= 10, run.ready) == (True, 0)


def test_ten_minute_jobs_each_get_a_process_and_keep_it():
    run = Simulation(True, job=600, least=0).publish(8).run(900)
    assert set(run.sizes[10:420]) == {8}
    assert (len(run.waits), run.sizes[-1]) == (8, 0)


@either_way
def test_a_saturated_database_stops_the_growth(reports):
    run = Simulation(reports, database=4, most=40).publish(20_000).run(280)
    assert max(run.sizes) == 10
    assert run.obstacles[-1].startswith("more processes bring no more throughput: 10 handle")


@given(
    st.integers(0, 3),
    st.lists(st.tuples(st.sampled_from([0, 1, 7, 10**9]), st.none() | st.integers(0, 500))),
    st.booleans(),
)
def test_any_readings_give_a_size_within_the_bounds(least, steps, boots):
    program, scaler = Program(minprocs=least, maxprocs=9, scale_down_after=2), Scaler()
    size = serving = least
    for second, (ready, done) in enumerate(steps):
        sample = Sample(second, ready, size, serving if boots else size, done, done and done % 3)
        serving, size = size, scaler.decide(program, sample).size
        assert least <= size <= min(sample.size + ready, 9)
        serving = min(serving, size)


def test_a_limit_is_shared_by_need_and_nobody_gets_nothing():
    assert fair_shares(12, [Demand(0, 20, 0), Demand(0, 10, 0)]) == [8, 4]
    assert fair_shares(6, [Demand(0, 100, 6), Demand(0, 1, 0), Demand(2, 2, 2)]) == [3, 1, 2]


@given(st.integers(0, 60), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20))))
def test_shares_use_the_room_and_exceed_no_need(room, wishes):
    claims = [Demand(least, max(least, need), 0) for least, need in wishes]
    shares = fair_shares(room, claims)
    assert all(c.least <= share <= c.need for c, share in zip(claims, shares, strict=True))
    least, need = (sum(claim[part] for claim in claims) for part in (0, 1))
    assert sum(shares) == max(least, min(room, need))
