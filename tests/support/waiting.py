import time
import traceback


def wait_for(condition, timeout=30):
    """Returns the first true result. The timeout is generous: it only ends a test that hangs."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            caller = traceback.extract_stack()[-2]
            raise AssertionError(f"still {result!r}: {caller.line}")
        time.sleep(0.02)
    return result
