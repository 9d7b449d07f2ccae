import time
import traceback


def wait_for(condition, timeout=30):
    """Returns the first true result. The timeout is generous: it only ends a test that hangs."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > timeout:
            caller = traceback.extract_stack()[-2]
            raise AssertionError(f"still {result!r}: {caller.line}")
        time.sleep(min(0.02 + waited / 10, 0.2))  # asking costs the CPU that it waits for
    return result
