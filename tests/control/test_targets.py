from typing import NamedTuple

import pytest

from amqpmgr.config.program import Program
from amqpmgr.control.targets import select
from amqpmgr.util.errors import Error


class Candidate(NamedTuple):
    name: str
    program: Program
    queues: tuple
    pid: int | None


MAIL = Program(name="mail", program_group="shop", queues=("out",), duplicate=2)
SHOP = Program(name="shop")
NUMBER = Program(name="11", program_group="shop")
EMPTY = Program(name="empty")
CANDIDATES = [
    Candidate("mail:0", MAIL, ("out_0",), 11),
    Candidate("mail:1", MAIL, ("out_1",), 12),
    Candidate("shop:0", SHOP, ("mail", "other"), None),
    Candidate("11:0", NUMBER, (), 13),
]


def names(*targets):
    return [found.name for found in select(targets, CANDIDATES, [MAIL, SHOP, NUMBER, EMPTY])]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("all", ["mail:0", "mail:1", "shop:0", "11:0"]),
        ("shop", ["mail:0", "mail:1", "11:0"]),
        ("shop:", ["mail:0", "mail:1", "11:0"]),
        ("shop:*", ["mail:0", "mail:1", "11:0"]),
        ("mail", ["mail:0", "mail:1"]),
        ("shop:0", ["shop:0"]),
        ("other", ["shop:0"]),
        ("out_1", ["mail:1"]),
        ("out", ["mail:0", "mail:1"]),
        ("11", ["11:0"]),
        ("12", ["mail:1"]),
        ("empty", []),
    ],
)
def test_a_name_means_the_first_kind_of_thing_that_has_it(target, expected):
    assert names(target) == expected


def test_a_process_named_twice_is_chosen_once():
    assert names("12", "mail") == ["mail:0", "mail:1"]


def test_one_unknown_target_refuses_them_all():
    with pytest.raises(Error, match=r"'mial'; did you mean mail\?"):
        names("shop", "mial")
