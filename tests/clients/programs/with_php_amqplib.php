<?php
// The round of tests/clients/test_libraries.py, with php-amqplib. Arguments: URL NAME.
// As under a web server, each work message is published by a process of its own: URL NAME KIND BODY.

require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Channel\AMQPChannel;
use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Message\AMQPMessage;
use PhpAmqpLib\Wire\AMQPTable;

function connect(string $url): AMQPStreamConnection
{
    $parts = array_map('rawurldecode', parse_url($url));
    $vhost = substr($parts['path'] ?? '', 1) ?: '/';
    return new AMQPStreamConnection(
        $parts['host'], (int) $parts['port'], $parts['user'], $parts['pass'], $vhost,
        connection_timeout: 60, read_write_timeout: 60,
    );
}

/** Prints how many messages came back. */
function publish_once(string $url, string $queue, string $kind, string $body): void
{
    $connection = connect($url);
    $channel = $connection->channel();
    $returned = 0;
    $message = new AMQPMessage($kind === 'large' ? str_repeat($body, 300000) : $body, [
        'delivery_mode' => 2,
        'application_headers' => new AMQPTable(['pid' => getmypid()]),
    ]);
    if ($kind === 'plain') {
        $channel->queue_declare($queue, durable: true, auto_delete: false);
        $channel->basic_publish($message, '', $queue);
    } else {
        $channel->set_return_listener(function () use (&$returned) {
            $returned++;
        });
        $channel->set_nack_handler(fn () => throw new RuntimeException('nacked'));
        $channel->confirm_select();
        $channel->basic_publish($message, '', $queue, mandatory: true);
        $channel->wait_for_pending_acks_returns();
    }
    $channel->close();
    $connection->close();
    echo $returned;
}

function in_new_process(string ...$arguments): int
{
    $command = implode(' ', array_map('escapeshellarg', [PHP_BINARY, __FILE__, ...$arguments]));
    exec($command, $output, $status);
    return $status === 0 ? (int) end($output) : throw new RuntimeException(implode("\n", $output));
}

/** Starts a consumer. The function that it returns waits for a number of bodies. */
function collect(AMQPChannel $channel, string $queue, bool $noAck): Closure
{
    $bodies = new ArrayObject();
    $channel->basic_consume($queue, no_ack: $noAck, callback: function (AMQPMessage $message) use ($bodies, $noAck) {
        $bodies[] = $message->body;
        if (!$noAck) {
            $message->ack();
        }
    });
    return function (int $count) use ($channel, $bodies): array {
        while (count($bodies) < $count) {
            $channel->wait();
        }
        return $bodies->getArrayCopy();
    };
}

function work(string $url, string $name, AMQPStreamConnection $server): array
{
    $returned = 0;
    foreach (['plain', 'confirmed'] as $kind) {
        foreach (range(0, 9) as $n) {
            $returned += in_new_process($url, $name, $kind, "$kind $n");
        }
    }
    $returned += in_new_process($url, $name, 'large', 'x');
    $returned += in_new_process($url, "$name.nowhere", 'confirmed', 'lost');
    $worker = $server->channel();
    $worker->basic_qos(0, 5, false);
    return ['consumed' => collect($worker, $name, false)(21), 'returned' => $returned];
}

function fanout(string $name, AMQPStreamConnection $server, AMQPStreamConnection $client): array
{
    $publisher = $client->channel();
    $publisher->exchange_declare($name, 'fanout');
    $takers = [];
    foreach ([$server, $client] as $connection) {
        $channel = $connection->channel();
        [$queue] = $channel->queue_declare('', exclusive: true);
        $channel->queue_bind($queue, $name);
        $takers[] = collect($channel, $queue, true);
    }
    foreach (range(0, 2) as $n) {
        $publisher->basic_publish(new AMQPMessage("news $n"), $name);
    }
    return array_map(fn ($take) => $take(3), $takers);
}

function rpc(string $name, AMQPStreamConnection $server, AMQPStreamConnection $client): array
{
    $service = $server->channel();
    $service->queue_declare("$name.rpc", exclusive: true);
    $service->basic_consume("$name.rpc", no_ack: true, callback: fn (AMQPMessage $request) =>
        $service->basic_publish(new AMQPMessage(strtoupper($request->body)), '', $request->get('reply_to')));
    $replies = [];
    foreach (['queue', 'direct'] as $body) {
        $channel = $client->channel();
        $replyTo = $body === 'queue' ? $channel->queue_declare('', exclusive: true)[0] : 'amq.rabbitmq.reply-to';
        $take = collect($channel, $replyTo, true);
        $channel->basic_publish(new AMQPMessage($body, ['reply_to' => $replyTo]), '', "$name.rpc");
        $service->wait();
        $replies[] = $take(1)[0];
    }
    return $replies;
}

[, $url, $name] = $argv;
if ($argc > 3) {
    publish_once($url, $name, $argv[3], $argv[4]);
    exit;
}
[$server, $client] = [connect($url), connect($url)];
$report = work($url, $name, $server);
$report += ['fanout' => fanout($name, $server, $client), 'rpc' => rpc($name, $server, $client)];
$client->close();
$server->close();
echo json_encode($report), "\n";
