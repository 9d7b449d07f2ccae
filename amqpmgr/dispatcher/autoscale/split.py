"""Divides one pool's size among the nodes of a fleet. Each node works out the same answer."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.autoscale.sample import Sample
from amqpmgr.dispatcher.autoscale.scaler import ScaleDecision, Scaler


class Part(NamedTuple):
    """One node's processes of a pool that several nodes have."""

    node: str
    size: int
    least: int  # both are `size` while it cannot change
    most: int
    serving: int = 0
    load: float | None = None

    @classmethod
    def from_json(cls, node: str, fields: dict[str, Any]) -> "Part":
        return cls(node, *(fields[key] for key in ("size", "least", "most", "serving", "load")))

    def to_json(self) -> dict[str, Any]:
        """Returns what the other nodes are sent, which may run another release."""
        return {
            "node": self.node,
            "size": self.size,
            "least": self.least,
            "most": self.most,
            "serving": self.serving,
            "load": self.load,
        }


def decide_together(
    scaler: Scaler, program: Program, now: Sample, own: Part, others: Sequence[Part]
) -> ScaleDecision:
    """Sizes all the parts as one pool, and returns this node's share. `now.done` is the queue's."""
    parts = [own, *others]
    loads = [part.load for part in parts if part.load is not None]
    whole = now._replace(
        size=sum(part.size for part in parts),
        serving=sum(part.serving for part in parts),
        load=sum(loads) if len(loads) == len(parts) else None,
    )
    least, most = sum(part.least for part in parts), sum(part.most for part in parts)
    decision = scaler.decide(replace(program, minprocs=least, maxprocs=most), whole)
    return decision._replace(
        size=own_share(decision.size, own, others),
        need=own_share(decision.need, own, others),
        reason=f"{decision.reason}; {decision.size} on {len(parts)} nodes together",
    )


def own_share(total: int, own: Part, others: Sequence[Part]) -> int:
    """The smallest grow first and the largest shrink first, so no process moves for nothing."""
    parts = [own, *others]
    sizes = [min(max(part.size, part.least), part.most) for part in parts]
    step = 1 if total > sum(sizes) else -1
    turns = [(step * sizes[n], part.node, n) for n, part in enumerate(parts)]
    heapq.heapify(turns)
    missing = abs(total - sum(sizes))
    while missing and turns:
        _, node, n = heapq.heappop(turns)
        if parts[n].least <= sizes[n] + step <= parts[n].most:
            sizes[n] += step
            missing -= 1
            heapq.heappush(turns, (step * sizes[n], node, n))
    return sizes[0]
