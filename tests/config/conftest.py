import textwrap

import pytest

from amqpmgr.config.findings import ConfigError
from amqpmgr.config.loader import load


@pytest.fixture
def read(tmp_path):
    def read(main="", **consumers):
        for name, content in {
            "amqp": main,
            **{f"consumer/{k}": v for k, v in consumers.items()},
        }.items():
            path = tmp_path / f"{name}.ini"
            path.parent.mkdir(exist_ok=True)
            is_bytes = isinstance(content, bytes)
            path.write_bytes(
                content if is_bytes else textwrap.dedent(content).lstrip("\n").encode()
            )
        return load(str(tmp_path / "amqp.ini"))

    return read


@pytest.fixture
def mistakes(read):
    def mistakes(main="", **consumers):
        with pytest.raises(ConfigError) as caught:
            read(main, **consumers)
        return caught.value.mistakes

    return mistakes
