"""The whole job, the way that a team would do it."""

import grp
import pwd
import shutil
import signal
import subprocess
import sys
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import psutil
import pytest

from amqpmgr.config.locations import load_common
from tests.support.instance import AMQPMGR, ROOT, SAMPLES, is_alive, needs_root
from tests.support.scripts import PRINTER
from tests.support.waiting import wait_for

QUEUES = ("07_14_delay_queue_0", "07_14_delay_queue_1")
PHP_CLIENT = """
    $socket = stream_socket_client("unix://$argv[1]") or exit(1);
    fwrite($socket, "startall|0");
    fclose($socket);
"""


def replace_in(path, *pairs):
    text = path.read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


@pytest.fixture(params=["php", "python"])
def sample(request, mgr, broker, beanstalkd):
    """The Yii sample, with only its ports changed; and the same with a function."""
    shutil.copytree(SAMPLES / "yii", mgr.folder, dirs_exist_ok=True)
    mgr.config = mgr.folder / "conf/amqp.ini"
    mgr.socket = mgr.folder / "run/amqp_consumer_serve.sock"
    mgr.process_file = mgr.folder / "conf/process_manager.ini"
    mgr.error_log_file = mgr.folder / "log/error.log"
    mgr.environment["AMQP_PORT"] = str(broker.port)
    replace_in(
        mgr.config,
        ("= 5672", f"= {broker.port}"),
        ("= 11300", f"= {beanstalkd.port}"),
        ("[include]", "[web]\nport = 0\n[include]"),
    )
    if request.param == "python":
        mgr.write("conf/orders.py", PRINTER)
        replace_in(
            mgr.folder / "conf/consumer/orders.ini", ("script = ../yii", "function = orders:handle")
        )
    state = load_common(str(mgr.config)).state_dir
    yield mgr
    mgr.cli("shutdown", code=None)
    shutil.rmtree(state)
    for queue in QUEUES:
        broker.channel.queue_delete(queue)


def test_the_sample_consumes_and_obeys_the_cli_the_socket_and_the_file(sample, broker):
    mgr = sample

    def expect(count):
        pids = mgr.settle(count)
        wait_for(lambda: sum(broker.consumers(queue) or 0 for queue in QUEUES) == count)
        return pids

    def socat(text):
        answer = mgr.run(["socat", "-t30", "-", f"UNIX-CONNECT:{mgr.socket}"], input=f"{text}\n")
        assert answer.stdout == "ok\n"

    def sed(script):
        subprocess.run(["sed", "-i", script, mgr.process_file], check=True)

    mgr.cli("check")
    mgr.start()
    first = expect(4)
    assert sorted(mgr.file_lines().values()) == sorted([f"{queue},07_14" for queue in QUEUES] * 2)
    for number, queue in enumerate(QUEUES):
        mgr.cli("publish", queue, input="".join(f"{n}\n" for n in range(number, 1000, 2)))

    def consumed():
        lines = mgr.cli("logs", "07_14", "-n", 2000).stdout.splitlines()
        return sorted(int(line.split("|")[1]) for line in lines)

    wait_for(lambda: consumed() == list(range(1000)))

    mgr.cli("stop", "07_14:0")
    expect(3)
    mgr.cli("restart")
    assert not set(expect(4).values()) & set(first.values())
    mgr.cli("copy", "07_14:3")
    pids = expect(5)

    socat(f"stop|{pids['07_14:0']}")
    expect(4)
    socat(f"restart|{pids['07_14:1']}")
    wait_for(lambda: pids["07_14:1"] not in mgr.real_pids())
    socat(f"copy|{pids['07_14:2']}")
    pids = expect(5)

    sed(f"/^{pids['07_14:5']}_/d")
    expect(4)
    sed(f"/^{pids['07_14:1']}_/p")
    expect(5)
    sed(f"s/^{pids['07_14:2']}_/fresh_/")
    wait_for(lambda: pids["07_14:2"] not in mgr.real_pids())
    expect(5)

    assert mgr.status()["write_queue"]["carried"]
    assert [broker.ready(queue) for queue in QUEUES] == [0, 0]
    assert list((mgr.folder / "log").glob("20??-??/access_20??-??-??.log"))
    assert mgr.error_log() == ""


@needs_root
def test_a_web_application_drives_it_as_another_user(sample):
    mgr, user = sample, pwd.getpwnam("www-data")
    as_user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    mgr.start()
    assert mgr.run(["php", "-r", PHP_CLIENT, mgr.socket], **as_user).returncode == 1
    mgr.cli("shutdown")
    group = grp.getgrgid(user.pw_gid).gr_name
    replace_in(mgr.config, ("[common]", f"[common]\nsocket_group = {group}"))
    mgr.start(umask=0o077)
    mgr.cli("stop", "all")
    assert mgr.run(["php", "-r", PHP_CLIENT, mgr.socket], **as_user).returncode == 0
    mgr.settle(4)
    count = ["php", "-r", "echo count(parse_ini_file($argv[1]));", mgr.process_file]
    assert mgr.run(count, **as_user).stdout == "4"
    assert mgr.events("command")[-1]["by"] == "www-data"


@pytest.mark.parametrize("source", ["init", "conf"])
def test_the_shipped_configs_work(mgr, broker, source):
    if source == "init":
        mgr.cli("init", mgr.folder)
        assert "nothing was written" in mgr.cli("init", mgr.folder, code=1).stderr
    else:
        shutil.copytree(ROOT / "conf", mgr.folder, dirs_exist_ok=True)
    replace_in(
        mgr.config,
        ("= 5672", f"= {broker.port}\n[common]\nstate_dir = state\n[web]\nport = 0\n[amqp]"),
    )
    assert mgr.check()["warnings"] == []
    mgr.start()
    mgr.cli("publish", "hello", '{"id": 1}')
    wait_for(lambda: "received {'id': 1}" in mgr.cli("logs", "hello").stdout)


def test_the_built_wheel_is_complete(mgr):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", mgr.folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = mgr.folder.glob("*.whl")
    shutil.unpack_archive(wheel, mgr.folder / "site", "zip")
    assert {path.name.partition("-")[0] for path in (mgr.folder / "site").iterdir()} == {"amqpmgr"}
    for kind in ("web/templates/page.html", "web/static/main.js", "jobs/stores/redis.lua"):
        assert (mgr.folder / "site/amqpmgr" / kind).exists()
    init = [sys.executable, "-m", "amqpmgr", "init", mgr.folder / "new"]
    assert mgr.run(init, cwd=mgr.folder / "site").stdout.count("wrote") == 3


def test_the_demo_consumes_and_ctrl_c_leaves_nothing(mgr):
    temporary = mgr.folder / "t"
    temporary.mkdir()
    environment = mgr.environment | {"TMPDIR": str(temporary)}
    with subprocess.Popen(
        [AMQPMGR, "demo"], env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            headline = next(
                line for line in demo.stdout if "have handled" in line and "handled 0" not in line
            )
            link = next(line for line in demo.stdout if "console" in line).split()[-1]
            with build_opener(HTTPCookieProcessor(), ProxyHandler({})).open(link) as page:
                assert b"payments:2" in page.read()
            started = [*mgr.marked(), *psutil.Process(demo.pid).children(recursive=True)]
            names = {process.name() for process in started}
        finally:
            demo.send_signal(signal.SIGINT)
            demo.communicate()
    assert (demo.returncode, headline.split()[:2]) == (0, ["amqpmgr", "demo:"])
    assert {"epmd", "beam.smp"} <= names
    wait_for(lambda: not any(is_alive(process.pid) for process in started))
    assert list(temporary.iterdir()) == []
