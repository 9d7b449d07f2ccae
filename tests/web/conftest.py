import pytest

from tests.support.console import Console
from tests.support.scripts import READY_AT_ONCE

CONFIG = """
    [defaults]
    command = ./child
    program_group = shop
    [consumer:mail]
    queueName = mail
    numprocs = 2
    [consumer:orders]
    queueName = orders
"""


@pytest.fixture
def start_console(mgr):
    def start(config=CONFIG, web="port = 0", code=0):
        mgr.script("child", f"echo hello from $AMQPMGR_PROCESS\n{READY_AT_ONCE}")
        mgr.start(f"{config}\n[web]\n{web}", code=code)
        return Console(mgr)

    return start


@pytest.fixture
def console(start_console):
    return start_console()
