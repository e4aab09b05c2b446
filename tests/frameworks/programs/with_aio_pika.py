"""aio-pika's robust connection, which confirms and runs each delivery as a task. Argument: publish or work."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import aio_pika
import driver
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage


async def ask(line: str) -> str:
    return await asyncio.to_thread(driver.ask, line)


async def on_message(message: AbstractIncomingMessage) -> None:
    try:
        async with message.process():
            await ask(f"start {message.body.decode()}")
            await ask(f"done {message.body.decode()}")
    except Exception as error:
        await ask(f"error {error!r}")


async def publish(channel: AbstractChannel) -> None:
    while True:
        number, _ = (await ask("next")).split()
        message = aio_pika.Message(number.encode(), delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
        try:
            await channel.default_exchange.publish(message, "jobs")
        except Exception as error:
            await ask(f"failed {error!r}")
        else:
            await ask("sent")


async def main() -> None:
    # A job at the gate takes up a thread, even after its task was cancelled.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(100))
    connection = await aio_pika.connect_robust(driver.URL)
    channel = await connection.channel()
    queue = await channel.declare_queue("jobs", durable=True)
    if sys.argv[1] == "work":
        await channel.set_qos(prefetch_count=driver.PREFETCH)
        await queue.consume(on_message)
        await asyncio.Future()
    else:
        await publish(channel)


asyncio.run(main())
