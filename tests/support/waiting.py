import time


def wait_for(condition, timeout=30):
    """Returns the first true result. The timeout is generous: it only ends a test that hangs."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            code = condition.__code__
            raise AssertionError(f"still {result!r} at {code.co_filename}:{code.co_firstlineno}")
        time.sleep(0.02)
    return result
