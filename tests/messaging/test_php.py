"""php-amqplib at the other end."""

import json
import subprocess

from tests.support.waiting import wait_for

PRELUDE = """<?php
    require 'PhpAmqpLib/autoload.php';
    use PhpAmqpLib\\Message\\AMQPMessage;
    [, $port, $queue, $user, $password] = $argv;
    $connection = new PhpAmqpLib\\Connection\\AMQPStreamConnection('127.0.0.1', $port, $user, $password);
    $channel = $connection->channel();
"""


def php(source, broker, queue):
    argv = ["php", "--", str(broker.port), queue, *broker.login]
    program = f"{PRELUDE}{source}\n$connection->close();"
    return subprocess.run(argv, input=program, capture_output=True, text=True, check=True).stdout


def test_it_publishes_to_the_worker(mgr, broker, queue, start_worker):
    start_worker("def handle(message): print(message.data)", "serializer = php")
    source = """
        $order = ['id' => 7, 'items' => ['é', 1.5]];
        $json = new AMQPMessage(json_encode($order), ['content_type' => 'application/json']);
        $channel->basic_publish($json, '', $queue);
        $channel->basic_publish(new AMQPMessage(serialize($order)), '', $queue);
    """
    php(source, broker, queue)
    wait_for(lambda: mgr.log("w:0") == "{'id': 7, 'items': ['é', 1.5]}\n" * 2)


def test_it_consumes_from_the_client(client, broker, queue):
    broker.declare(queue)
    order = {"id": 7, "items": ["é", None]}
    client.publish(queue, order, serializer="php")
    client.publish(queue, order, delay=0.05)
    source = """
        $found = [];
        $channel->basic_consume($queue, '', false, true, false, false, function ($m) use (&$found) {
            $found[] = $found ? json_decode($m->body) : unserialize($m->body);
        });
        while (count($found) < 2) $channel->wait();
        echo json_encode($found);
    """
    assert json.loads(php(source, broker, queue)) == [order, order]


def test_it_calls_the_worker(broker, queue, start_worker):
    start_worker("def handle(message): return {'price': message.data['sku'] * 2}")
    source = """
        [$replies] = $channel->queue_declare('', false, false, true);
        $channel->basic_consume($replies, '', false, true, false, false, function ($reply) {
            echo $reply->get('correlation_id'), ' ', $reply->body;
        });
        $properties = ['content_type' => 'application/json', 'reply_to' => $replies, 'correlation_id' => 'c1'];
        $channel->basic_publish(new AMQPMessage('{"sku": 7}', $properties), '', $queue);
        $channel->wait();
    """
    assert php(source, broker, queue) == 'c1 {"price":14}'
