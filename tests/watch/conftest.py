import pytest

from tests.support.scripts import NAPPER


@pytest.fixture
def start_pool(mgr, broker, queue):
    def start(keys, amqp=broker.section, common="", code=0):
        broker.declare(queue)
        mgr.write("app.py", NAPPER)
        mgr.start(f"{amqp}\n[consumer:w]\nqueueName = {queue}\n{keys}", common, code)

    return start
