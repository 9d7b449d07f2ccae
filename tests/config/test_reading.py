import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.loader import load
from amqpmgr.config.locations import load_common
from tests.support.instance import SAMPLES

CLEAN = "[consumer]\nqueueName = mail\nnumprocs = 2\ncommand = run {queueName} 100%\n"


def argvs(config):
    return [list(launch.argv) for launch in config.launches()]


def test_the_yii_sample():
    config = load(str(SAMPLES / "yii/conf/amqp.ini"))
    script = str(SAMPLES / "yii/yii")
    assert [(launch.name, launch.argv) for launch in config.launches()] == [
        (
            f"07_14:{n}",
            ("/usr/bin/php", script, "amqp/consumer", f"07_14_delay_queue_{n // 2}", "1"),
        )
        for n in range(4)
    ]
    assert config.common.access_log == str(SAMPLES / "yii/log/%Y-%m/access_%Y-%m-%d.log")
    assert config.handler.back_end == "beanstalk"
    assert (config.redis.user, config.redis.password) == (None, None)
    assert config.warnings == ()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace(" = ", "\t=\t").encode(),
        CLEAN.replace(" = ", "=").encode(),
        CLEAN.replace(" = ", "\u00a0=\u00a0").encode(),
        CLEAN.replace("\n", "  ; 注释\n\n# more\n").encode(),
        CLEAN.replace("\n", "\n    ").encode(),
        CLEAN.replace("[consumer]\n", "").encode(),
        CLEAN.replace("[consumer]", "[ CONSUMER ]").replace("queueName =", "QUEUE_NAME =").encode(),
        CLEAN.replace("mail", '"mail"').replace("= 2", "= '2'").encode(),
        CLEAN.replace("run {queueName} 100%", '"run {queueName} 100%"').encode(),
        CLEAN.replace("run {", "run\n   {").encode(),
        CLEAN.replace("run {", "run \\\n   {").replace(" 100", "\\ \n\t100").encode(),
        CLEAN.replace("run {", "run\u00a0{").replace(" 100", "\u3000100").encode(),
        (CLEAN + "numprocs = 2\n").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert argvs(read(mail=content)) == [["run", "mail", "100%"]] * 2


def test_what_a_deeper_line_may_hold(read):
    config = read(mail="command = env \\\n  A=1 artisan\n  queue:work a\\\\\n  'b\u00a0c'")
    assert argvs(config) == [["env", "A=1", "artisan", "queue:work", "a\\", "b\u00a0c"]]


@pytest.mark.parametrize(
    ("line", "attribute", "expected"),
    [
        ("stopwaitsecs = 90", "stopwaitsecs", 90),
        ("stopwaitsecs = 250ms", "stopwaitsecs", 0.25),
        ("stopwaitsecs = 1.5 M", "stopwaitsecs", 90),
        ("stopwaitsecs = 1d", "stopwaitsecs", 86400),
        ("stdout_logfile_maxbytes = 2K", "stdout_logfile_maxbytes", 2048),
        ("stdout_logfile_maxbytes = 1gb", "stdout_logfile_maxbytes", 2**30),
        ("stopsignal = sigusr2", "stopsignal", signal.SIGUSR2),
        ("stop_signal = 2", "stopsignal", signal.SIGINT),
        ("auto_restart = Unexpected", "autorestart", "unexpected"),
        ("autorestart = OFF", "autorestart", "false"),
        ("exitcodes = 0, 2", "exitcodes", (0, 2)),
        ("umask = 027", "umask", 0o27),
        ("program = 007", "name", "007"),
        ("numprocs =", "numprocs", 1),
        ("numprocs = ; later", "numprocs", 1),
        ("queueName = a, b", "queues", ("a", "b")),
        ('queueName = "a ;b"', "queues", ("a ;b",)),
        ("queueName = a#b", "queues", ("a#b",)),
    ],
)
def test_values(read, line, attribute, expected):
    (program,) = read(mail=f"command = run\n{line}").programs.values()
    assert getattr(program, attribute) == expected


def test_a_value_never_becomes_two_arguments_or_a_placeholder(read, monkeypatch):
    monkeypatch.setenv("WORDS", "a 'b {qos}")
    config = read(
        "[common]\nnode = web1",
        mail="""
        queueName = "my {node}"
        command = run --q={queueName} ${WORDS} ${UNSET_:-x} $${node} {other} {}
            '{"a": 1} ;x' {index}
        """,
    )
    assert argvs(config) == [
        ["run", "--q=my web1", "a 'b {qos}", "x", "${node}", "{other}", "{}", '{"a": 1} ;x', "0"]
    ]


@given(
    st.lists(
        st.text(st.characters(categories="LNPSZ", exclude_characters="'${\u2028\u2029")), max_size=4
    )
)
def test_quoted_words_arrive_unchanged(read, words):
    quoted = " ".join(f"'{word}'" for word in words)
    assert argvs(read(mail=f"command = run {quoted} ; note".encode())) == [["run", *words]]


def test_environment_adds_to_the_defaults(read):
    config = read(
        "[defaults]\nenvironment = A=0,Z=z\nnumprocs = 3",
        mail='command = run\nenvironment = A=x y, B="1,2 ;3",\n  C={c},D=',
    )
    launches = list(config.launches())
    assert len(launches) == 3
    assert launches[0].environment == {"A": "x y", "B": "1,2 ;3", "C": "{c}", "D": "", "Z": "z"}


def test_duplicates_of_a_list_and_several_consumers_in_a_file(read):
    config = read(
        many="""
        [consumer:b]
        queueName = x,y
        duplicate = 2
        command = run {queueName}
        [consumer:a]
        queueName = x
        duplicate = 1
        command = run {queueName}
        """
    )
    assert [(launch.name, launch.argv[1]) for launch in config.launches()] == [
        ("a:0", "x"),
        ("b:0", "x_0,y_0"),
        ("b:1", "x_1,y_1"),
    ]


def test_relative_paths_start_at_the_main_file(read, tmp_path):
    (launch,) = read(
        mail="command = run\ndirectory = app\nlogfile = l/%d-%H-{index}.log"
    ).launches()
    assert launch.directory == f"{tmp_path}/app"
    assert launch.logs[0].pattern == f"{tmp_path}/l/%d-%%H-0.log"


def test_a_folder_with_braces_and_percent_signs_stays_text(tmp_path):
    folder = tmp_path / "{index} %d [x]"
    (folder / "consumer").mkdir(parents=True)
    (folder / "amqp.ini").write_text("")
    (folder / "consumer/a.ini").write_text("command = run\nlogfile = a.log")
    (launch,) = load(str(folder / "amqp.ini")).launches()
    assert launch.directory == str(folder)
    assert launch.logs[0].pattern == f"{tmp_path}/{{index}} %%d [x]/a.log"


def test_dot_dot_after_a_link_means_what_it_does_to_the_system(tmp_path):
    (tmp_path / "app/conf").mkdir(parents=True)
    (tmp_path / "app/conf/amqp.ini").write_text("[common]\npidfile = ../pid")
    (tmp_path / "etc").symlink_to("app/conf")
    pidfile = load(str(tmp_path / "etc/amqp.ini")).common.pidfile
    assert os.path.realpath(pidfile) == str(tmp_path / "app/pid")


def test_level_is_a_set(read):
    assert read("[common]\nlevel = info, error").common.level == {
        *("INFO", "ERROR", "CRITICAL", "ALERT", "EMERGENCY")
    }
    (warning,) = read("[common]\nlevel = INFO", mail=CLEAN).warnings
    assert warning.startswith("amqp.ini:2: level is a list")


@pytest.mark.parametrize(
    ("command", "warning"),
    [("run {queue}", "did you mean queueName?"), ("run > log", "no shell runs the command")],
)
def test_a_command_that_is_probably_not_what_was_meant(read, command, warning):
    assert warning in read(mail=f"command = {command}").warnings[0]


def test_servers(read):
    config = read(
        "[amqp]\nurl = amqps://a%40b:p%2Fq@mq/%2f?heartbeat=5\n[redis]\nurl = redis://:s@r/3"
    )
    amqp, redis = config.amqp, config.redis
    assert (amqp.addresses, amqp.user, amqp.password) == ([("mq", 5671)], "a@b", "p/q")
    assert (amqp.vhost, amqp.heartbeat, amqp.uses_tls) == ("/", 5, True)
    assert (redis.address, redis.password, redis.db) == (("r", 6379), "s", 3)
    assert "p/q" not in repr(config)
    hosts = read("[amqp]\nhost = a, b:1, ::1, [::1]:2\nport = 9").amqp.addresses
    assert hosts == [("a", 9), ("b", 1), ("::1", 9), ("::1", 2)]


def test_each_config_has_its_own_default_paths(tmp_path):
    for name in ("amqp.ini", "other.ini"):
        (tmp_path / name).write_text("")
    first, second = (load_common(str(tmp_path / name)) for name in ("amqp.ini", "other.ini"))
    for key in ("state_dir", "pidfile", "unix", "access_log", "process_file"):
        assert getattr(first, key) != getattr(second, key)
    assert first.process_file == str(tmp_path / "process_manager.ini")
