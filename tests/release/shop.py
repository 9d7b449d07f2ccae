"""The application and the configs with which the samples were recorded, and are read again."""

import json

APP = """
    import json, os, time
    import amqpmgr

    app = amqpmgr.App.from_config("amqp.ini")

    def note(**fields):
        with open("notes", "a") as file:
            file.write(json.dumps(fields | {"time": time.time(), "code": amqpmgr.__file__}) + "\\n")

    def handle(message):
        text = message.body.decode()
        if text.startswith("bad") and not os.path.exists("fixed"):
            raise ValueError(f"cannot ship {text}")
        note(
            text=text,
            attempt=message.attempt,
            headers=message.headers,
            exchange=message.exchange,
            routing_key=message.routing_key,
        )

    @app.task(name="charge", queue="payments", retries=0)
    def charge(amount):
        if amount < 0 and not os.path.exists("fixed"):
            raise ValueError("the card was declined")
        note(text=f"charged {amount}")
        return {"charged": amount}

    @app.task(name="settle", queue="payments", retries=1, retry_delay=86400)
    def settle():
        raise ConnectionError("the bank is closed")

    @app.task(name="audit", queue="payments")
    def audit():
        note(text="auditing")
        while not os.path.exists("release"):
            time.sleep(0.02)
        return "audited"
"""

COMMON = "node = web1"

# No path in a command or a directory, so that the fingerprints are the same on every machine.
PROCESSES = """
    [defaults]
    command = sleep 600
    directory = /
    startsecs = 0
    [consumer:mail]
    queueName = mail
    [consumer:sms]
    queueName = "sms (eu)"
    numprocs = 2
    [consumer:thumbs]
    queueName = thumbs
    maxprocs = 4
    [consumer:broken]
    command = sh -c "exit 3"
    startsecs = 1
    startretries = 0
    [alert:pager]
    command = true
    when = crash_loop
    after = 0
    [cron:sweep]
    every = 1s
    task = sweep
"""

FINGERPRINTS = """
    [amqp]
    host = mq1.example, mq2.example:5673
    user = shop
    password = not-a-secret
    vhost = shop
    [beanstalk]
    host = tubes.example
    [defaults]
    directory = /srv/shop
    [consumer:command]
    command = consume {queueName} {qos} {index} {node}
    queueName = mail
    duplicate = 2
    qos = 5
    environment = B=2,A={index}
    user = nobody
    umask = 027
    stderr_logfile = AUTO
    [consumer:yii]
    queueName = mail
    script = /srv/shop/yii
    request = amqp/consumer
    [consumer:plain]
    queueName = orders
    function = shop:handle
    [consumer:tuned]
    queueName = refunds, returns
    function = shop:handle
    python = /srv/shop/venv/bin/python
    stopsignal = INT
    retries = 5
    retry_delay = 250ms
    timeout = 2m
    threads = 4
    preload = yes
    no_ack = yes
    serializer = msgpack
    accept_pickle = yes
    hooks = shop:Audit, shop:Trace
    record = yes
    max_concurrent = 8
    rate_limit = 100/m
    max_load = 6.5
    min_free_memory = 1GB
    min_free_disk = 2GB
    require_mount = /mnt/invoices
    [consumer:tube]
    queueName = thumbs
    broker = beanstalk
    exec = resize {queueName}
    [program:supervised]
    command = /srv/shop/listen --port 80%(process_num)02d
    process_name = %(program_name)s_%(process_num)02d
    numprocs = 2
"""

QUEUES = """
    [queue:orders]
    type = quorum
    exchange = shop
    exchange_type = topic
    routing_key = order.*
    [queue:refunds]
    max_priority = 5
    single_active_consumer = yes
    [queue:reminders]
    delay = 90s
    deliver_to = refunds
"""

ORDERS = """
    [consumer:orders]
    queueName = orders
    function = app:handle
    retries = 1
    retry_delay = 0.05
    startsecs = 0
"""

THUMBS = """
    [consumer:thumbs]
    queueName = thumbs
    broker = beanstalk
    function = app:handle
    retries = 0
    startsecs = 0
"""

PAYMENTS = """
    [consumer:payments]
    queueName = payments
    function = app:app
    threads = 2
    startsecs = 0
"""

WORKERS = f"{QUEUES}{ORDERS}record = yes\n{THUMBS}"

FLEET_NAME, FLEET_SECRET = "shop", "correct horse battery staple"
FLEET = f"""
    [fleet]
    name = {FLEET_NAME}
    secret = {FLEET_SECRET}
    [consumer:mail]
    queueName = mail
    command = sleep 600
    startsecs = 0
    maxprocs = 4
    [cron:report]
    schedule = @yearly
    queue = reports
    body = go
"""


def start(mgr, config, **options):
    mgr.write("app.py", APP)
    return mgr.start(config, COMMON, **options)


def notes(mgr):
    """What the application has done so far."""
    return [json.loads(line) for line in mgr.read("notes").split("\n")[:-1]]


def done(mgr):
    return sorted(note["text"] for note in notes(mgr))


def jobs_section(redis_port=None, prefix="amqpmgr"):
    """The records are kept for long enough that the samples never expire."""
    jobs = "[jobs]\nkeep = 36500d\n"
    if not redis_port:
        return jobs
    return f"{jobs}store = redis\nprefix = {prefix}\n[redis]\nport = {redis_port}\n"
