import pytest


@pytest.fixture
def start_worker(mgr, broker, queue):
    def start(source, settings="", amqp=broker.section, code=0):
        mgr.write("app.py", source)
        config = f"{amqp}\n[consumer:w]\nqueueName = {queue}\nfunction = app:handle\n{settings}"
        return mgr.start(config, code=code)

    return start
