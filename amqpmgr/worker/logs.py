"""Makes what an application logs appear in its process's log."""

import logging


def set_default_logging() -> None:
    """Call it once the application is imported. What that has configured stays as it is.

    The root logger gets no handler, since `logging.basicConfig` would then do nothing later.
    """
    pika = logging.getLogger("pika")
    if pika.level == logging.NOTSET:  # it logs many lines for each connection, and we log one
        pika.setLevel(logging.CRITICAL)
    root = logging.getLogger()
    if root.handlers:
        return
    if root.level == logging.WARNING:
        root.setLevel(logging.INFO)
    logging.lastResort = handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
