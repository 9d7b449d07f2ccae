<?php
// A consumer that knows nothing of amqpmgr: php moody.php PORT QUEUE [poll]
// A message is the seconds to work for, or "hold" to work until the file `release` exists.
// SIGUSR1 makes it cancel its subscription, and SIGUSR2 close its connection; it then lives on.
require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Exception\AMQPTimeoutException;

[, $port, $queue] = $argv;
$polls = in_array('poll', $argv);
$signal = 0;
foreach ([SIGTERM, SIGUSR1, SIGUSR2] as $number) {
    pcntl_signal($number, function ($number) use (&$signal) { $signal = $number; });
}

function work($message)
{
    echo 'began ', getmypid(), " $message->body\n";
    while ($message->body === 'hold' && !file_exists('release')) {
        usleep(20000);
    }
    usleep((int) ((float) $message->body * 1e6));
    echo 'ended ', getmypid(), " $message->body\n";
    $message->ack();
}

$connection = new AMQPStreamConnection('127.0.0.1', (int) $port, 'guest', 'guest');
$channel = $connection->channel();
$channel->queue_declare($queue, false, true, false, false);
$channel->basic_qos(0, 1, false);
$tag = $polls ? null : $channel->basic_consume($queue, '', false, false, false, false, 'work');

while (pcntl_signal_dispatch() && !$signal) {
    try {
        if (!$polls) {
            $channel->wait(null, false, 0.1);
        } elseif ($message = $channel->basic_get($queue)) {
            work($message);
        } else {
            usleep(100000);
        }
    } catch (AMQPTimeoutException) {
    }
}
$signal === SIGUSR1 ? $channel->basic_cancel($tag) : $connection->close();
while (pcntl_signal_dispatch() && $signal !== SIGTERM) {
    usleep(50000);
}
