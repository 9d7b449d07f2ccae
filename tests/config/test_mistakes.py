import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.findings import ConfigError
from amqpmgr.config.keys import declared
from amqpmgr.config.loader import SECTIONS
from amqpmgr.config.program import Program


def test_one_run_names_every_mistake(mistakes):
    assert mistakes(
        "[comon]\n[amqp]\nhots = a\nport = many\n[handler]\nclass = beanstalkd",
        mail="[consumer]\ncommand = run\nnumproc = 2\nstopsignal = TREM",
    ) == [
        "amqp.ini:1: unknown section [comon]; did you mean common?",
        "amqp.ini:3: unknown key hots in [amqp]; did you mean host?",
        "amqp.ini:4: port: expected a whole number from 1 to 65535, not 'many'",
        "amqp.ini:6: class: 'beanstalkd' is not one of local, amqp, redis, beanstalk; "
        "did you mean beanstalk?",
        "consumer/mail.ini:3: unknown key numproc in [consumer]; did you mean numprocs?",
        "consumer/mail.ini:4: stopsignal: unknown signal 'TREM'; did you mean TERM?",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("queueName = a;note", "could start a comment"),
        ("queueName = a ；note", "full-width semicolon"),
        ("queueName = #a", "could start a comment"),
        ("queueName = a b", "put commas between queues"),
        ("queueName = a，b", "not a usable name"),
        ("queueName = a\u200b", "not a usable name"),
        ("queueName = “a”", "curly quotes"),
        ('queueName = "a', "not closed"),
        ("queueName: a", "not a colon"),
        ("queueName", "expected key = value"),
        ("  numprocs = 2", "indented under command"),
        ("  numprocs: 2", "indented under command"),
        ("max_memory = 512", "512 would be bytes; give a unit, as in 512MB"),
        ("command = other", "another value at consumer/mail.ini:2"),
        ("function = a:b", "not both"),
        ("numprocs = 1.5", "whole number"),
        ("numprocs = 10001", "from 0 to 10000"),
        ("startsecs = 1,5", "expected a time"),
        ("duplicate = 2", "needs a queueName"),
        ("directory = ${UNSET_}", "UNSET_ is not set"),
        ("directory = ${A", "expected ${NAME}"),
        ("environment = A=1 B=2", "put a comma"),
        ("environment = A=1,2", "quote a value that has a comma"),
        ("program = a:b", "not a usable name"),
        ("program = all", "means every process"),
        ("[consumer", "section header"),
    ],
)
def test_a_wrong_or_ambiguous_line_is_named(mistakes, line, cause):
    found = mistakes(mail=f"[consumer]\ncommand = run\n{line}\n")
    assert any(text.startswith("consumer/mail.ini:3: ") and cause in text for text in found), found


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[common]\n; 日志\n".encode("gbk"), "amqp.ini:2: this is not UTF-8"),
        ("[common]\n".encode("utf-16"), "amqp.ini:1: this is not UTF-8"),
        ("[common]\n".encode("utf-16-le"), "amqp.ini:1: this line holds a NUL"),
        (b";" * (4 * 2**20 + 1), "amqp.ini: the file is larger than 4 MiB"),
        (b"[common]\npidfile = amqp.ini", "amqp.ini:2: pidfile: /"),
        (b"[common]\npidfile = x\n[pipe]\npipe_file = ./x", "amqp.ini:4: pipe_file: /"),
        (b"[common]\nprocess_file = consumer/pids.ini", "amqp.ini:2: process_file: /"),
        (b"[common]\naccess_log = log/", "amqp.ini:2: access_log: expected a file"),
        (b"level = INFO", "amqp.ini:1: this key needs a [section]"),
        (b"[consumer]\ncommand = a {script}", "amqp.ini:2: the command uses {script}"),
        (b"[consumer]\nscript = yii", "amqp.ini:1: amqp needs a command"),
        (b"[amqp]\nurl = amqp://a\nhost = b", "amqp.ini:3: host has another value in url"),
        (
            b"[consumer]\ncommand = a\nqueueName = q\nduplicate = 101\nnumprocs = 100",
            "amqp.ini:1: this makes more than 10000",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used(mistakes, content, expected):
    (found,) = mistakes(content)
    assert found.startswith(expected)


def test_two_programs_with_one_name(mistakes):
    assert mistakes(a="program = x\ncommand = run", b="program = x\ncommand = run") == [
        "consumer/b.ini:1: x is already a program at consumer/a.ini:1"
    ]


@pytest.mark.parametrize(
    "line",
    [
        "password = hunter2;x",
        'password = "hunter2',
        "password hunter2",
        "password: hunter2",
        "pasword = hunter2",
        "password = hunter2${",
        "password = hunter2\npassword = other",
        "url = amqp://u:hunter2/x@host",
        "url = amqp://u:hunter2@host:port",
        "url = http://u:hunter2@host",
        "host = amqp://u:hunter2@host",
    ],
)
def test_no_message_repeats_a_password(mistakes, line):
    assert "hunter2" not in " ".join(mistakes(f"[amqp]\n{line}"))


_KEYS = [
    (section, known.spellings[0])
    for section, settings in (*SECTIONS.items(), ("consumer", Program))
    for known in declared(settings)
    if section != "include"
]
_PIECES = st.sampled_from([*"\"'\\;#{}$%,=:[]~/ \n\t-.019aé", "${", "{index}", "amqp://", "²"])


@given(st.lists(st.tuples(st.sampled_from(_KEYS), st.lists(_PIECES, max_size=8)), max_size=6))
def test_any_text_gives_a_config_or_mistakes_with_their_place(read, entries):
    text = "[defaults]\ncommand = run\n"
    text += "".join(f"[{section}]\n{key} = {''.join(value)}\n" for (section, key), value in entries)
    try:
        launches, found = list(read(text.encode()).launches()), []
    except ConfigError as error:
        launches, found = [], error.mistakes
    assert all(launch.argv for launch in launches)
    assert all(mistake.startswith("amqp.ini:") for mistake in found)


def test_a_password_that_reads_as_a_comment_is_warned_of(read):
    warning = "amqp.ini:2: password is empty, as ; starts a comment; quote the value"
    assert warning in read("[amqp]\npassword = ;s3cret").warnings
    assert warning not in read("[amqp]\npassword = ; none yet").warnings
