"""The round of tests/clients/test_libraries.py, with aio-pika. Arguments: URL NAME."""

import asyncio
import json
import sys

import aio_pika
from aio_pika import Message

url, name = sys.argv[1:]


async def collect(queue, no_ack=False):
    inbox = asyncio.Queue()
    await queue.consume(inbox.put, no_ack=no_ack)

    async def take(count):
        bodies = []
        for _ in range(count):
            message = await inbox.get()
            bodies.append(message.body.decode())
            if not no_ack:
                await message.ack()
        return bodies

    return take


async def work(server, client):
    plain, returned = await client.channel(publisher_confirms=False), 0
    await plain.declare_queue(name, durable=True)
    for n in range(10):
        await plain.default_exchange.publish(Message(f"plain {n}".encode()), name)
    exchange = (await client.channel(on_return_raises=True)).default_exchange
    messages = [Message(f"confirmed {n}".encode(), delivery_mode=2, headers={"n": n}) for n in range(10)]
    await asyncio.gather(*(exchange.publish(message, name) for message in [*messages, Message(b"x" * 300_000)]))
    try:
        await exchange.publish(Message(b"lost"), f"{name}.nowhere", mandatory=True)
    except aio_pika.exceptions.DeliveryError:
        returned = 1
    worker = await server.channel()
    await worker.set_qos(prefetch_count=5)
    take = await collect(await worker.get_queue(name))
    return {"consumed": await take(21), "returned": returned}


async def fanout(server, client):
    exchange = await (await client.channel()).declare_exchange(name, "fanout", auto_delete=True)
    takers = []
    for connection in (server, client):
        queue = await (await connection.channel()).declare_queue(exclusive=True)
        await queue.bind(name)
        takers.append(await collect(queue, no_ack=True))
    for n in range(3):
        await exchange.publish(Message(f"news {n}".encode()), "")
    return [await take(3) for take in takers]


async def rpc(server, client):
    service, replies = await server.channel(publisher_confirms=False), []

    async def answer(request):
        await service.default_exchange.publish(Message(request.body.upper()), request.reply_to, mandatory=False)

    await (await service.declare_queue(f"{name}.rpc", exclusive=True)).consume(answer, no_ack=True)
    for body in (b"queue", b"direct"):
        channel = await client.channel()
        if body == b"queue":
            queue = await channel.declare_queue(exclusive=True)
        else:
            queue = await channel.get_queue("amq.rabbitmq.reply-to")
        take = await collect(queue, no_ack=True)
        await channel.default_exchange.publish(Message(body, reply_to=queue.name), f"{name}.rpc")
        replies += await take(1)
    return replies


async def main():
    async with await aio_pika.connect(url) as server, await aio_pika.connect(url) as client:
        return {**await work(server, client), "fanout": await fanout(server, client), "rpc": await rpc(server, client)}


print(json.dumps(asyncio.run(main())))
