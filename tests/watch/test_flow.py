from amqpmgr.dispatcher.monitor.queue_state import Flow


def test_the_trickle_before_a_burst_is_not_taken_for_what_the_consumers_can_do():
    flow = Flow()
    for second in range(10):
        flow.record(second, ready=0, done=second / 10)
    flow.record(10, ready=1000, done=1)
    assert flow.wait(10, api_rate_out=None) == 1


def test_a_lasting_backlog_waits_for_its_length_over_the_rate():
    flow = Flow()
    for second in range(20):
        flow.record(second, ready=1000, done=second * 4)
    assert flow.wait(19, api_rate_out=None) == 250
