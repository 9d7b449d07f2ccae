import pytest

from amqpmgr import Client, Queue


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("type = quorom", "did you mean quorum?"),
        ("type = quorum\nmax_priority = 5", "takes no max_priority"),
        ("routing_key = a", "needs an exchange"),
        ("exchange = x\nexchange_type = topic", "needs a routing_key"),
        ("routing_key = #\nexchange = x\nexchange_type = topic", '"#"'),
        ("exchange = x\nexchange_type = fanout\nduplicate = 2", "every copy"),
        ("exchange = x\nexchange_type = headers\nmatch_headers = x-a=1", "start with x-"),
        ("delay = 5s", "need each other"),
        ("broker = beanstalk\ntype = quorum", "a tube has no type"),
    ],
)
def test_a_wrong_queue_is_named_with_its_line(mistakes, keys, cause):
    (found,) = mistakes(f"[queue:q]\n{keys}")
    assert found.startswith(f"amqp.ini:{keys.count(chr(10)) + 2}: ")
    assert cause in found


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[queue:a]\ndelay = 1\ndeliver_to = b\n[queue:b]\ndelay = 1\ndeliver_to = a", "circle"),
        ("[queue:a]\nexchange = x\n[queue:b]\nexchange = x\nexchange_type = fanout", "another"),
        ("[queue:a]\nduplicate = 3\n[consumer:c]\nqueueName = a\nexec = cat", "set the same here"),
        ("[queue:a]\nbroker = beanstalk\n[consumer:c]\nqueueName = a\nexec = cat", "broker ="),
        ("[consumer:c]\nqueueName = a:b\nbroker = beanstalk\nexec = cat", "tube"),
        ("[consumer:c]\nqueueName = a\ncommand = cat\nretries = 5", "retries"),
        ("[consumer:c]\nqueueName = a\nexec = cat\npreload = yes", "preload"),
    ],
)
def test_sections_that_disagree(mistakes, text, cause):
    assert cause in mistakes(text)[0]


def test_python_gets_the_same_checks():
    with pytest.raises(ValueError, match="queue q: a quorum queue takes no max_priority"):
        Client("amqp://127.0.0.1:1").declare(Queue("q", type="quorum", max_priority=5))
