<?php
// php-amqplib. "publish" is one web request: it connects, sends one job and closes. "work" has a reconnect loop.

require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Channel\AMQPChannel;
use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Message\AMQPMessage;

function ask(string $line): string
{
    $desk = stream_socket_client('tcp://127.0.0.1:' . getenv('DESK_PORT'));
    stream_set_timeout($desk, 3600);
    fwrite($desk, getenv('NAME') . " $line\n");
    return stream_get_contents($desk);
}

function open_channel(): AMQPChannel
{
    $url = parse_url(getenv('BROKER_URL'));
    // With the defaults of 3 s, a busy machine would cause errors of its own.
    $connection = new AMQPStreamConnection(
        $url['host'], $url['port'], $url['user'], $url['pass'], substr($url['path'], 1),
        connection_timeout: 60, read_write_timeout: 60,
    );
    $channel = $connection->channel();
    $channel->queue_declare('jobs', durable: true, auto_delete: false);
    return $channel;
}

function publish(): void
{
    [$number] = explode(' ', ask('next'));
    try {
        $channel = open_channel();
        $connection = $channel->getConnection();
        $channel->basic_publish(new AMQPMessage($number, ['delivery_mode' => 2]), '', 'jobs');
        $channel->close();
        $connection->close();
        ask('sent');
    } catch (Exception $error) {
        ask('failed ' . $error->getMessage());
    }
}

function work(): void
{
    while (true) {
        try {
            $channel = open_channel();
            $channel->basic_qos(0, (int) getenv('PREFETCH'), false);
            $channel->basic_consume('jobs', callback: function (AMQPMessage $message) {
                ask("start $message->body");
                ask("done $message->body");
                $message->ack();
            });
            while ($channel->is_consuming()) {
                $channel->wait();
            }
        } catch (Exception $error) {
            ask('error ' . $error->getMessage());
        }
        try {
            ($channel ?? null)?->getConnection()?->close();
        } catch (Exception) {
            // It is dead already.
        }
        sleep(1);
    }
}

$argv[1] === 'work' ? work() : publish();
