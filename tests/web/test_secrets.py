import xmlrpc.client

from tests.support.console import Console
from tests.support.waiting import wait_for

SECRETS = (
    "S3CRET1",
    "pwd-value",
    "login-value",
    "two words",
    "from-outside",
    "sla/sh",
    "misplaced",
)
ARGUMENTS = (
    '-pS3CRET1 --pwd=pwd-value --user a:login-value --db-password "two words" '
    "${SHOP_SECRET} amqp://u:sla/sh@host --region=plain"
)


def test_no_page_shows_a_secret_and_a_viewer_gets_no_arguments(mgr, broker, queue):
    mgr.script("traced", 'echo "+ $*" >&2; exit 1')
    config = f"""{broker.section}
        [fleet]
        name = {queue}
        secret = {queue * 2}
        [consumer:a]
        command = ./traced {ARGUMENTS}
        startretries = 0
        [consumer:b]
        command = DB_PASSWORD=misplaced ./traced
        startretries = 0
        [web]
        port = 0
    """
    mgr.environment["SHOP_SECRET"] = "from-outside"
    started = mgr.start(config, code=1)
    console = Console(mgr)
    wait_for(lambda: console.get("/api/settings?program=a&fleet").status == 200)
    settings = ("/program?name=a", "/api/settings?program=a", "/api/settings?program=a&fleet")
    others = ("/", "/program?name=b", "/events", "/health", "/nodes", "/api/status?fleet")
    others += ("/api/plan", "/api/logs?target=a", "/api/logs?own=error")
    calls = (((), "getAllProcessInfo"), (("a:0", 0, 0), "readProcessStdoutLog"))
    shown = started.stdout + started.stderr + mgr.cli("check", code=1).stdout
    for token in (console.token, console.read_token):
        answers = [console.send("GET", path, token=token) for path in (*settings, *others)]
        for arguments, method in calls:
            call = xmlrpc.client.dumps(arguments, f"supervisor.{method}")
            answers.append(console.send("POST", "/RPC2", call, token))
        assert {answer.status for answer in answers} == {200}
        shown += "".join(answer.text for answer in answers)
    assert [secret for secret in SECRETS if secret in shown] == []
    assert "+ ***" in console.get("/api/logs?target=a").text
    for path in settings:
        assert "${SHOP_SECRET} amqp://u:***@host --region=plain" in console.get(path).text
        for_viewer = console.send("GET", path, token=console.read_token).text
        assert "./traced (arguments hidden)" in for_viewer
        assert "${SHOP_SECRET}" not in for_viewer


def test_logs_mask_a_secret_that_a_reload_added(mgr, start_console):
    console = start_console("")
    mgr.script("traced", 'echo "+ $*"; exec sleep 600')
    mgr.configure("[consumer:a]\ncommand = ./traced --token added-later\n[web]\nport = 0")
    mgr.cli("reload")
    wait_for(lambda: "added-later" in mgr.log("a:0"))
    lines = (
        console.get("/api/logs?target=a").json["lines"] + mgr.call("tail", targets=["a"])["lines"]
    )
    assert [line["line"] for line in lines] == ["+ --token ***"] * 2
    mgr.cli("signal", "KILL", "a")
    (event,) = wait_for(lambda: mgr.events("exited"))
    assert "+ --token ***" in event["text"]
    assert "added-later" not in mgr.error_log()
    call = xmlrpc.client.dumps(("a:0", 0, 99), "supervisor.tailProcessStdoutLog")
    assert "+ --token ***" in console.send("POST", "/RPC2", call, console.read_token).text
