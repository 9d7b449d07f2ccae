"""Children that several tests need."""

from tests.support.instance import SAMPLES

# Goes on after SIGTERM until the file `release` exists.
SLOW_TO_STOP = """
    trap 'stopping=1' TERM
    echo "$AMQPMGR_ID ready" 1<> "$AMQPMGR_PIPE"
    until [ "$stopping" ] && [ -e release ]; do sleep 0.05; done
"""

READY_AT_ONCE = """
    echo "$AMQPMGR_ID ready" 1<> "$AMQPMGR_PIPE"
    exec sleep 600
"""

PRINTER = """
    def handle(message):
        print(message.body.decode())
"""


def yii(port):
    """The keys that run the PHP sample against a private broker."""
    script = SAMPLES / "yii" / "yii"
    return f"script = {script}\nrequest = amqp/consumer\nenvironment = AMQP_PORT={port}\n"


def php(port, *options):
    """A PHP consumer that sleeps for as long as each message says; see the script."""
    script = SAMPLES / "moody.php"
    return f"command = php {script} {port} {{queueName}} {' '.join(options)}\n"


NAPPER = """
    import os, time

    def handle(message):
        print("began", os.getpid(), message.body.decode())
        if message.body == b"hold":
            while not os.path.exists("release"):
                time.sleep(0.02)
        else:
            time.sleep(float(message.body))
        print("ended", os.getpid(), message.body.decode())
"""
