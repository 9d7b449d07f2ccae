import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.sections import Fleet
from amqpmgr.control.protocol import Request
from amqpmgr.control.server import Caller
from amqpmgr.dispatcher.autoscale.fleet_pools import Part, own_share
from amqpmgr.dispatcher.monitor.subscribers import SharedSubscriberTracker
from amqpmgr.fleet.calls import CallClient, CallServer
from amqpmgr.fleet.roster import Peer, Roster
from amqpmgr.fleet.signer import MAX_AGE, ForgedError, Signer, StaleError
from amqpmgr.util.errors import Error

FLEET = Fleet(name="shop", secret="s" * 70)


def beat(node, run=None, joined=0, **fields):
    return {"node": node, "run": run or node, "joined": joined, "interval": 2, **fields}


@given(st.data())
def test_no_change_to_a_sealed_message_goes_unnoticed(data):
    sealed = bytearray(Signer(FLEET, "a", "1").sign({"command": "status"}))
    sealed[data.draw(st.integers(0, 80))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(ForgedError):
        Signer(FLEET, "b", "2").verify(bytes(sealed))


@pytest.mark.parametrize(
    "other", [Fleet(name="shop", secret="s" * 71), Fleet(name="x", secret="s" * 70)]
)
def test_the_whole_secret_and_the_name_are_in_the_key(other):
    with pytest.raises(ForgedError):
        Signer(other, "b", "2").verify(Signer(FLEET, "a", "1").sign({}))


def test_a_message_opens_once_and_never_when_it_is_old(monkeypatch):
    sealed, receiver = Signer(FLEET, "a", "1").sign({"x": 1}), Signer(FLEET, "b", "2")
    assert receiver.verify(sealed)["x"] == 1
    assert receiver.verify(sealed) is None
    later = time.time() + MAX_AGE + 1
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(StaleError):
        Signer(FLEET, "b", "3").verify(sealed)


def test_the_longest_in_touch_leads_and_nobody_before_all_were_heard():
    roster = Roster("b")
    for now in (100, 102, 104):
        roster.receive(beat("b", joined=50), now)
        roster.receive(beat("a", joined=10), now)
        assert (roster.leader(now) and roster.leader(now).name) == ("a" if now == 104 else None)
    for now in (106, 108, 110, 112):
        roster.receive(beat("b", joined=50), now)
    assert roster.leader(112).name == "b"
    assert roster.leader(120) is None  # it no longer hears itself


def test_a_new_daemon_is_no_twin_of_the_dead_one_but_is_of_a_live_one():
    roster = Roster("me")
    roster.receive(beat("a", "old"), 100)
    roster.receive(beat("a", "new"), 101)
    assert [peer.run for peer in roster.listed()] == ["new"]
    roster.receive(beat("a", "old"), 102)
    assert len(roster.duplicates(102)) == 2


def test_a_command_runs_once_through_lost_and_repeated_messages_and_never_late():
    async def scenario():
        ran, replies, requests = [], [], []

        async def execute(request, caller):
            ran.append(caller.name)
            return {"n": len(ran)}

        def reply(_run, message):
            replies.append(message)
            if len(replies) > 2:
                calling.receive(message)

        def request(_run, message):
            requests.append(message | {"run": "a", "node": "a"})
            answering.receive(requests[-1])
            answering.receive(requests[-1])

        calling, answering, now = CallClient(request), CallServer(reply, execute), time.monotonic()
        peer = Peer(beat("b", clock=now), now, now)
        assert await calling.call(peer, Request("copy", {}), Caller("ann")) == {"n": 1}
        assert len(requests) > 1
        peer.beat["clock"] -= 11
        with pytest.raises(Error, match="too late, so nothing was done"):
            await calling.call(peer, Request("copy", {}), Caller("ann"))
        assert ran == ["ann, from a"]

    asyncio.run(scenario())


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=1, max_size=6),
    st.integers(0, 60),
)
def test_the_shares_add_up_and_none_moves_against_the_total(triples, total):
    parts = [
        Part(f"n{n}", size, least, most)
        for n, (least, size, most) in enumerate(map(sorted, triples))
    ]
    shares = [own_share(total, part, [p for p in parts if p is not part]) for part in parts]
    least, most, size = (sum(getattr(p, name) for p in parts) for name in ("least", "most", "size"))
    assert sum(shares) == min(max(total, least), most)
    for share, part in zip(shares, parts, strict=True):
        assert part.least <= share <= part.most
        assert (share - part.size) * (total - size) >= 0


def test_consumers_elsewhere_neither_hide_a_loss_nor_pass_for_ours():
    subscribers, connected = SharedSubscriberTracker(), set()

    def take(count, remote_consumers):
        subscribers.remote_consumers = remote_consumers
        subscribers.update(count, ["x", "y"], [], 0, connected.__contains__)
        return subscribers.seen, subscribers.lost, subscribers.unidentified

    assert take(3, 0) == (set(), set(), 0)  # another node's have come, and it has not said so yet
    connected |= {"x", "y"}
    assert take(5, 3) == ({"x", "y"}, set(), 0)
    connected.remove("x")
    take(5, 3)  # as x goes, one comes elsewhere
    assert take(5, 4) == ({"x", "y"}, {"x"}, 0)
    assert take(4, 4) == ({"x", "y"}, {"x"}, 1)  # y is connected, and may have cancelled
