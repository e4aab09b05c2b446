//! A blocking client with one channel, which costs much less than what it measures.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::amqp::Field::*;
use crate::amqp::*;

pub const PATIENCE: Duration = Duration::from_secs(60);
const CHANNEL: u16 = 1;
const WRITE_SIZE: usize = 64 * 1024;
const HEARTBEAT_SECONDS: u16 = 60;

#[derive(Clone, Copy)]
pub enum Acks {
    None,
    Every { deliveries: u64, prefetch: u16 },
}

pub struct Client {
    socket: TcpStream,
    inbox: Inbox,
    published: u64,
    confirmed: u64,
}

pub fn publication(queue: &str, size: usize) -> Message {
    Message::new(CHANNEL, PUBLISH, &[Short(0), Name(b""), Name(queue.as_bytes()), Octet(0)], size)
}

impl Client {
    /// Logs in as guest and opens a channel.
    pub fn connect(port: u16) -> Result<Self> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).context("connecting")?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.write_all(PROTOCOL_HEADER)?;
        let mut client = Self { socket, inbox: Inbox::new(), published: 0, confirmed: 0 };
        client.expect(START)?;
        let properties = b"\x07productS\0\0\0\x0damqplug-bench";
        client.send(0, START_OK, &[Blob(properties), Name(b"PLAIN"), Blob(b"\0guest\0guest"), Name(b"en_US")])?;
        let channel_max = client.expect(TUNE)?.short()?;
        client.send(0, TUNE_OK, &[Short(channel_max), Long(FRAME_MAX as u32), Short(HEARTBEAT_SECONDS)])?;
        client.call(0, OPEN, &[Name(b"/"), Name(b""), Octet(0)])?;
        client.call(CHANNEL, CHANNEL_OPEN, &[Name(b"")])?;
        Ok(client)
    }

    /// Closes the channel and then the connection.
    pub fn close(mut self) -> Result<()> {
        let goodbye = [Short(200), Name(b""), Short(0), Short(0)];
        self.call(CHANNEL, CHANNEL_CLOSE, &goodbye)?;
        self.call(0, CLOSE, &goodbye).map(drop)
    }

    pub fn declare(&mut self, queue: &str) -> Result<()> {
        const DURABLE: u8 = 2;
        self.call(CHANNEL, QUEUE_DECLARE, &[Short(0), Name(queue.as_bytes()), Octet(DURABLE), Blob(b"")]).map(drop)
    }

    pub fn depth(&mut self, queue: &str) -> Result<u64> {
        const PASSIVE: u8 = 1;
        let fields = [Short(0), Name(queue.as_bytes()), Octet(PASSIVE), Blob(b"")];
        let mut reply = self.call(CHANNEL, QUEUE_DECLARE, &fields)?;
        reply.name()?;
        Ok(reply.long()?.into())
    }

    pub fn delete(&mut self, queue: &str) -> Result<()> {
        self.call(CHANNEL, QUEUE_DELETE, &[Short(0), Name(queue.as_bytes()), Octet(0)]).map(drop)
    }

    /// How many messages it had.
    pub fn purge(&mut self, queue: &str) -> Result<u64> {
        Ok(self.call(CHANNEL, QUEUE_PURGE, &[Short(0), Name(queue.as_bytes()), Octet(0)])?.long()?.into())
    }

    pub fn declare_delayed_exchange(&mut self, name: &str) -> Result<()> {
        let arguments = Blob(b"\x0ex-delayed-typeS\0\0\0\x06fanout");
        let fields = [Short(0), Name(name.as_bytes()), Name(b"x-delayed-message"), Octet(0), arguments];
        self.call(CHANNEL, EXCHANGE_DECLARE, &fields).map(drop)
    }

    pub fn bind(&mut self, queue: &str, exchange: &str) -> Result<()> {
        let fields = [Short(0), Name(queue.as_bytes()), Name(exchange.as_bytes()), Name(b""), Octet(0), Blob(b"")];
        self.call(CHANNEL, QUEUE_BIND, &fields).map(drop)
    }

    pub fn delete_exchange(&mut self, name: &str) -> Result<()> {
        self.call(CHANNEL, EXCHANGE_DELETE, &[Short(0), Name(name.as_bytes()), Octet(0)]).map(drop)
    }

    /// Sends `body` with each id, and waits for the confirms. `headers` are a table's entries.
    pub fn publish_with_ids(&mut self, route: [&str; 2], headers: &[u8], body: &[u8], ids: Range<u64>) -> Result<()> {
        const HEADERS_AND_MESSAGE_ID: u16 = 0x2080;
        let ([exchange, key], mut out) = (route.map(|name| Name(name.as_bytes())), Vec::new());
        let method = [Short(0), exchange, key, Octet(0)];
        for id in ids {
            put_method(&mut out, CHANNEL, PUBLISH, &method);
            put_frame(&mut out, HEADER, CHANNEL, |out| {
                put_fields(out, &[Short(60), Short(0), LongLong(body.len() as u64), Short(HEADERS_AND_MESSAGE_ID)]);
                put_fields(out, &[Blob(headers), Name(id.to_string().as_bytes())]);
            });
            put_frame(&mut out, BODY, CHANNEL, |out| out.extend_from_slice(body));
            self.published += 1;
        }
        self.socket.write_all(&out)?;
        self.await_confirms()
    }

    /// Takes messages 0 to `count - 1`, and nacks each with requeue.
    pub fn fail(&mut self, queue: &str, count: u64, size: usize) -> Result<()> {
        const REQUEUE: u8 = 2;
        self.subscribe(queue, Some(100))?;
        (0..count).try_for_each(|number| {
            let tag = self.receive(number, size)?;
            self.send(CHANNEL, NACK, &[LongLong(tag), Octet(REQUEUE)])
        })
    }

    pub fn select_confirms(&mut self) -> Result<()> {
        self.call(CHANNEL, CONFIRM_SELECT, &[Octet(0)]).map(drop)
    }

    /// Sends a copy of `message` for each number, waiting for nothing.
    pub fn publish(&mut self, message: &Message, numbers: Range<u64>) -> Result<()> {
        let mut out = Vec::new();
        for number in numbers.clone() {
            message.put(&mut out, number);
            self.published += 1;
            if out.len() >= WRITE_SIZE || number + 1 == numbers.end {
                self.socket.write_all(&out).context("publishing")?;
                out.clear();
            }
        }
        Ok(())
    }

    /// As `publish`, with no more than `window` awaiting their confirms.
    pub fn publish_confirmed(&mut self, message: &Message, count: u64, window: u64) -> Result<()> {
        for first in (0..count).step_by(window as usize / 2) {
            self.publish(message, first..count.min(first + window / 2))?;
            self.await_confirms_up_to(self.published.saturating_sub(window / 2))?;
        }
        self.await_confirms()
    }

    /// Publishes at a fixed rate, however late the confirms are, and returns the seconds that each took.
    pub fn time_confirms(&mut self, message: &Message, count: u64, interval: Duration) -> Result<Vec<f64>> {
        let (mut socket, started, first) = (self.socket.try_clone()?, Instant::now(), self.published + 1);
        self.published += count;
        let send = move |number| {
            let mut out = Vec::new();
            message.put(&mut out, number);
            thread::sleep((started + interval * number as u32).saturating_duration_since(Instant::now()));
            let sent = Instant::now();
            socket.write_all(&out).map(|()| sent)
        };
        thread::scope(|scope| {
            let sender = scope.spawn(|| (0..count).map(send).collect::<Result<Vec<_>, _>>());
            let confirm = |number| self.await_confirms_up_to(number).map(|()| Instant::now());
            let confirmed = (first..first + count).map(confirm).collect::<Result<Vec<_>>>()?;
            let sent = sender.join().expect("the sender panicked")?;
            Ok(confirmed.into_iter().zip(sent).map(|(confirmed, sent)| (confirmed - sent).as_secs_f64()).collect())
        })
    }

    pub fn await_confirms(&mut self) -> Result<()> {
        self.await_confirms_up_to(self.published)
    }

    fn await_confirms_up_to(&mut self, number: u64) -> Result<()> {
        while self.confirmed < number {
            let mut ack = self.expect(ACK)?;
            let (tag, multiple) = (ack.long_long()?, ack.octet()? != 0);
            self.confirmed = if multiple { tag } else { self.confirmed + 1 };
        }
        Ok(())
    }

    /// Fails unless messages 0 to `count - 1` arrive, whole and in order.
    pub fn consume(&mut self, queue: &str, count: u64, size: usize, acks: Acks) -> Result<()> {
        self.subscribe(queue, if let Acks::Every { prefetch, .. } = acks { Some(prefetch) } else { None })?;
        for number in 0..count {
            let tag = self.receive(number, size).with_context(|| format!("delivery {number} of {count}"))?;
            if matches!(acks, Acks::Every { deliveries, .. } if (number + 1) % deliveries == 0 || number + 1 == count) {
                self.send(CHANNEL, ACK, &[LongLong(tag), Octet(1)])?;
            }
        }
        Ok(())
    }

    /// Without a prefetch, it is a consumer without acks.
    fn subscribe(&mut self, queue: &str, prefetch: Option<u16>) -> Result<()> {
        const NO_ACK: u8 = 2;
        let flags = match prefetch {
            None => NO_ACK,
            Some(prefetch) => self.call(CHANNEL, QOS, &[Long(0), Short(prefetch), Octet(0)]).map(|_| 0)?,
        };
        self.call(CHANNEL, CONSUME, &[Short(0), Name(queue.as_bytes()), Name(b"bench"), Octet(flags), Blob(b"")])
            .map(drop)
    }

    fn receive(&mut self, number: u64, size: usize) -> Result<u64> {
        let mut deliver = self.expect(DELIVER)?;
        deliver.name()?;
        let tag = deliver.long_long()?;
        let mut header = self.inbox.next_busy(&self.socket)?;
        ensure!(header.kind == HEADER && header.payload.body_size()? == size, "wrong content header");
        let mut seen = 0;
        while seen < size {
            let Frame { kind, payload: Payload(part), .. } = self.inbox.next_busy(&self.socket)?;
            ensure!(kind == BODY && seen + part.len() <= size, "wrong body frame");
            ensure!(seen > 0 || part.starts_with(&number.to_be_bytes()), "a message is missing or out of order");
            seen += part.len();
        }
        Ok(tag)
    }

    fn send(&mut self, channel: u16, method: MethodId, fields: &[Field]) -> Result<()> {
        let mut out = Vec::with_capacity(128);
        put_method(&mut out, channel, method, fields);
        Ok(self.socket.write_all(&out)?)
    }

    fn call(&mut self, channel: u16, method: MethodId, fields: &[Field]) -> Result<Payload<'_>> {
        self.send(channel, method, fields)?;
        self.expect(reply_to(method))
    }

    fn expect(&mut self, expected: MethodId) -> Result<Payload<'_>> {
        let Frame { kind, mut payload, .. } = self.inbox.next_busy(&self.socket)?;
        ensure!(kind == METHOD, "expected method {expected:?}, got a frame of type {kind}");
        match payload.method()? {
            method if method == expected => Ok(payload),
            CLOSE | CHANNEL_CLOSE => bail!("closed with {} {}", payload.short()?, payload.name()?.escape_ascii()),
            method => bail!("expected method {expected:?}, got {method:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_notices_a_missing_message_and_a_wrong_size() -> Result<()> {
        let broker = crate::null_broker::start()?;
        let filled = |queue: &str| -> Result<Client> {
            let mut client = Client::connect(broker.port)?;
            client.publish(&publication(queue, 100), 0..3)?;
            assert_eq!(client.depth(queue)?, 3);
            Ok(client)
        };
        filled("whole")?.consume("whole", 3, 100, Acks::None)?;

        let error = filled("resized")?.consume("resized", 3, 99, Acks::None).unwrap_err();
        assert_eq!(error.root_cause().to_string(), "wrong content header");

        // Another consumer takes message 0.
        filled("gap")?.consume("gap", 1, 100, Acks::Every { deliveries: 1, prefetch: 1 })?;
        let error = Client::connect(broker.port)?.consume("gap", 1, 100, Acks::None).unwrap_err();
        assert_eq!(error.root_cause().to_string(), "a message is missing or out of order");
        Ok(())
    }
}
