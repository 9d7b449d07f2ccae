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
