<?php
// Queues one invoice for an order, however often it is asked: php unique.php SOCKET QUEUE ORDER
[, $path, $queue, $order] = $argv;

$socket = stream_socket_client("unix://$path", $code, $message) or exit("$message\n");
fwrite($socket, json_encode([
    'command' => 'publish',
    'queue' => $queue,
    'body' => ['order' => (int) $order],
    'unique' => "invoice-$order",
]) . "\n");

$answer = json_decode(fgets($socket), true);
if (!$answer['ok']) {
    fwrite(STDERR, "{$answer['error']}\n");
    exit(1);
}
echo $answer['result']['duplicate'] ? 'already queued' : 'queued', " as job {$answer['result']['id']}\n";
