"""Divides the node's limit on processes among the pools that want more."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    least: int
    need: int
    size: int


def fair_shares(room: int, claims: Sequence[Demand]) -> list[int]:
    """Each has its least. Each further process goes to the one that has least of its need."""
    shares = [claim.least for claim in claims]

    def rank(number: int) -> tuple[float, bool, int, int]:
        claim, share = claims[number], shares[number]
        # In a tie, a running process stays where it is.
        return share / claim.need, share >= claim.size, -claim.need, number

    wanting = sorted(rank(n) for n, claim in enumerate(claims) if claim.need > claim.least)
    for _ in range(room - sum(shares)):
        if not wanting:
            break
        number = heapq.heappop(wanting)[-1]
        shares[number] += 1
        if shares[number] < claims[number].need:
            heapq.heappush(wanting, rank(number))
    return shares
