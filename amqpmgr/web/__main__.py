"""The web process as the dispatcher starts it. The dispatcher logs what it writes to stderr."""

import sys

from amqpmgr.config.loader import load
from amqpmgr.util.errors import Error
from amqpmgr.web.serve import serve

if __name__ == "__main__":
    try:
        serve(load(sys.argv[1]))
    except Error as error:
        sys.exit(str(error))
