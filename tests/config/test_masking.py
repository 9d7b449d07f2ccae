import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.formatting import effective_settings


def shown(config, key="command"):
    (program,) = config.programs.values()
    rows = {row["key"]: row["value"] for row in effective_settings(program)}
    return config.redact(rows[key])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-pSECRET -h db", "-p*** -h db"),
        ("-p x", "-p ***"),
        ("--pwd=x", "--pwd=***"),
        ("--user a:x -ub:y --user=c:z", "--user a:*** -ub:*** --user=c:***"),
        ('--db-password "two words" --verbose', "--db-password *** --verbose"),
        ('--db-password="two words"', "--db-password=***"),
        ("--apiKey -x-", "--apiKey ***"),
        ("-Ddb.password=x PGPASSWORD=y", "-Ddb.password=*** PGPASSWORD=***"),
        (
            "amqp://u:a/b@host/v --to=redis://:1/2@host",
            "amqp://u:***@host/v --to=redis://:***@host",
        ),
        ("amqp://${HIDDEN}:a/b@host", "amqp://${HIDDEN}:***@host"),
        ("u:x@tcp(db)/shop", "u:***@tcp(db)/shop"),
        ("https://host/?a=1&token=x&b=2", "https://host/?a=1&token=***&b=2"),
        ("--dsn 'mysql:host=db;pwd=x;port=1'", "--dsn mysql:host=db;pwd=***;port=1"),
        ("-H 'Authorization: Bearer x'", "-H 'Authorization: ***'"),
        ("""-d '{"token":"x","a":1}'""", """-d {"token":"***","a":1}"""),
        ("""-c 'exec mysql -px --token "a b"'""", "-c 'exec mysql -p*** --token ***'"),
        ("-c 'redis-cli -a x ping'", "-c 'redis-cli -a *** ping'"),
        ("${HIDDEN} --password=${HIDDEN} amqp://u:${HIDDEN}@host", None),
        ("--password=x${HIDDEN}", "--password=***"),
        ("${DB_PASSWORD:-x} ${LEVEL:-info}", "${DB_PASSWORD:-***} ${LEVEL:-info}"),
        ("--user www -u http://host:80/a --password-file /etc/x --no-auth --qos={qos} 'a b'", None),
    ],
)
def test_a_command_is_shown_as_written_without_its_secrets(read, monkeypatch, arguments, expected):
    monkeypatch.setenv("HIDDEN", "hunter2")
    config = read(f"[consumer:a]\ncommand = run {arguments}")
    assert shown(config) == f"run {expected or arguments}"


@pytest.mark.parametrize(
    ("lines", "key", "expected"),
    [
        ("[program:a]\ncommand = run %(ENV_HIDDEN)s", "command", "run %(ENV_HIDDEN)s"),
        ("[program:a]\nenvironment = A=x\ncommand = run %(ENV_A)s", "command", "run %(ENV_A)s"),
        ("[defaults]\ncommand = run ${HIDDEN}\n[program:a]", "command", "run ${HIDDEN}"),
        ("[consumer:a]\nqueueName = q\nexec = run ${HIDDEN} -px", "exec", "run ${HIDDEN} -p***"),
        ("[consumer:a]\nqueueName = q\nscript = yii\nrequest = ${HIDDEN}", "request", "${HIDDEN}"),
    ],
)
def test_no_way_to_give_arguments_shows_a_variables_value(read, monkeypatch, lines, key, expected):
    monkeypatch.setenv("HIDDEN", "hunter2")
    assert shown(read(lines), key) == expected


def test_output_loses_the_secrets_of_commands_and_keeps_ordinary_words(read, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "inherited")
    config = read(
        """
        [consumer:payments]
        command = run -pS3CRET! --db-password "two words" --routing-key orders -p production
        environment = API_KEY=abcdef, QUEUE_PASS=payments, MODE=careful
        """
    )
    assert (
        config.redact("+ run -pS3CRET! two words, inherited, abcdef, password=x amqp://u:a/b@host")
        == "+ run *** ***, ***, ***, password=*** amqp://u:***@host"
    )
    ordinary = "payments: orders in production, careful; token expired at http://host:80/@me"
    assert config.redact(ordinary) == ordinary


def test_a_line_that_supervisor_takes_for_a_key_is_not_repeated(read):
    config = read("[program:a]\ncommand = mysql\n-pSECRET --host=db")
    assert config.warnings == ("amqp.ini:3: this line in [program:a] is ignored",)


@given(
    st.text("@:/=&;'\" -$ab1", max_size=6),
    st.sampled_from(["-p{}", "--pwd={}", "--user=a:{}", "X_TOKEN={}", "amqp://u:{}@host/v"]),
    st.booleans(),
)
def test_no_character_in_a_password_lets_part_of_it_through(read, middle, form, is_in_shell):
    command = shlex.join(["run", form.format(f"QQ{middle}ZZ")])
    if is_in_shell:
        command = shlex.join(["sh", "-c", command])
    text = shown(read(f"[program:a]\ncommand={command}".replace(" ;", " ")))
    assert "QQ" not in text
    assert "ZZ" not in text
