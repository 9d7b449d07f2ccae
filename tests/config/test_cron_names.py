APP = """
    import io, sys
    from amqpmgr import App

    print("half a line", end="")
    sys.stdout = io.StringIO()
    app = App()

    @app.task
    def send(): ...

    def plain(message): ...
"""

CONFIG = """
    [consumer:letters]
    queueName = letters
    function = shop_application:app
    [consumer:plain]
    queueName = invoices
    function = shop_application:plain
    [queue:later]
    delay = 5s
    deliver_to = letters
"""


def warnings(mgr):
    return [text.split(": ", 1)[1] for text in mgr.check()["warnings"]]


def test_check_warns_of_a_task_or_a_queue_that_is_not_there(mgr, broker):
    mgr.write("shop_application.py", APP)
    crons = (
        "task = shop_application.send\nqueue = letters",
        "task = anything\nqueue = invoices",
        "task = anything\nqueue = elsewhere",
        "task = shop_application.sned\nqueue = letters",
        "task = send\nqueue = later",
        "task = shop_application.send",
        "body = x\nqueue = invoces",
    )
    sections = "".join(f"[cron:c{n}]\nevery = 60\n{keys}\n" for n, keys in enumerate(crons))
    mgr.configure(broker.section + CONFIG + sections)
    lacks = "shop_application:app, which consumes letters, has no task"
    assert warnings(mgr) == [
        f"{lacks} shop_application.sned; did you mean shop_application.send?",
        f"{lacks} send; did you mean shop_application.send?",
        "nothing here defines or consumes default; letters has that task, and consumes letters",
        "nothing here defines or consumes invoces; did you mean invoices?",
    ]


def test_check_warns_of_a_node_that_the_fleet_does_not_have(mgr, broker, queue):
    def about(nodes):
        mgr.configure(
            f"""{broker.section}
            [fleet]
            name = {queue}
            secret = {queue * 2}
            [cron:c]
            schedule = @yearly
            queue = {queue}.{{node}}
            scope = each_node
            nodes = {nodes}
            """,
            common="node = web1",
        )
        return [text for text in warnings(mgr) if "node" in text]

    assert about("wbe1") == [
        "this node is web1, and only a running daemon can tell whether the fleet has a node wbe1"
    ]
    assert about("web1") == []
    mgr.start()
    assert about("web1, wbe1") == ["this node has heard of no node wbe1; did you mean web1?"]
