import pytest

from amqpmgr.config.ini import LineError
from amqpmgr.handlers.format import parse


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ("[consumer:a]\ncommand = run “two words”", "curly quotes"),
        ("[consumer:a]\ncommand = run --name=“x”", "curly quotes"),
        ("[consumer:a]\ncommand = run —queue x", "long dash"),
        ("[consumer:a]\ncommand = run // a note", "starts no comment"),
        ("[consumer:a]\nexec = run >/dev/null\nqueueName = q", "no shell"),
        ("[program:a]\ncommand = run \\\n  --more", "line break"),
        ('[consumer:a]\nqueueName = "mail",sms\ncommand = run', 'name is "mail"'),
        ("[consumer:a]\nqueueName = [mail, sms]\ncommand = run", "name is [mail"),
        ("[consumer:a]\nenvironment = A=1，B=2\ncommand = run", "full-width comma"),
        ("[program:a]\nenvironment = A=“x”\ncommand = run", "curly quotes"),
        (
            "[amqp]\npassword = pasted\u200b\n[consumer:a]\ncommand = run",
            "invisible character U+200B",
        ),
    ],
)
def test_text_that_is_read_otherwise_than_it_looks_gets_a_warning(read, lines, warning):
    (found,) = read(lines).warnings
    assert found.startswith("amqp.ini:2: ")
    assert warning in found


def test_text_that_only_resembles_a_typo_gets_none(read):
    config = read(
        """
        [consumer:a]
        command = sh -c 'run >/dev/null' "it’s 1–2" --if >5 //host/share \\
            --more
        queueName = "mail,sms"
        environment = A="你好，世界"
        """
    )
    assert config.warnings == ()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("；12_1 = mail,shop", "put ; before"),
        ("＃12_1 = mail,shop", "put ; before"),
        ("-- 12_1 = mail,shop", "put ; before"),
        ('new = "mail",shop', "expected anything = QUEUE,PROGRAM"),
        ("new == mail,shop", "expected anything = QUEUE,PROGRAM"),
    ],
)
def test_the_process_file_starts_nothing_for_a_line_that_was_meant_otherwise(line, reason):
    with pytest.raises(LineError, match=reason):
        parse(line.encode())
