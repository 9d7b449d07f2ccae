from hypothesis import given, settings
from hypothesis import strategies as st

from amqpmgr.config.ini import LineError
from amqpmgr.handlers.format import ProcessRow, line_of, parse, render

_ROWS = [ProcessRow("mail", 0, 0, "mail", 11, ""), ProcessRow("é", 1, 1, 'a"$b', 12, "")]
_WRITTEN = render(7, _ROWS, 10)
_NOISE = st.sampled_from([b"", b"\n", b"\r", b"=", b",", b'"', b";", b"\\", b"\0", b"\xff\xfe"])
_EDITS = st.tuples(st.integers(0, len(_WRITTEN)), st.integers(0, 9), _NOISE | st.binary(max_size=3))


@settings(max_examples=2000)
@given(st.lists(_EDITS, max_size=3))
def test_a_damaged_file_gives_whole_lines_or_the_number_of_a_bad_one(edits):
    content = _WRITTEN
    for start, length, noise in edits:
        content = content[:start] + noise + content[start + length :]
    try:
        lines = [line for _, line in parse(content).lines]
    except LineError as error:
        assert 0 <= error.line <= len(content.splitlines())  # noqa: PT017
    else:
        assert all(line.queue and line.program for line in lines)
        assert edits or lines == [line_of(row, 10) for row in _ROWS]
