import subprocess
from contextlib import suppress

import psutil
import pytest

from amqpmgr.demo.servers import RabbitMQ


def test_an_erlang_helper_leaves_no_epmd_behind_when_the_broker_is_gone(tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        RabbitMQ(tmp_path).control("ping")
    strays = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "epmd" and process.environ().get("HOME") == str(tmp_path):
                strays.append(process)
                process.kill()
    assert strays == []
