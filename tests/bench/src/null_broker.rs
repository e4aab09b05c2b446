//! A broker that stores nothing, to show the ceiling of what stands before it. A queue is a count of
//! whole messages, and a consumer gets that many made-up ones of the same size.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};

use crate::amqp::Field::*;
use crate::amqp::*;
use crate::server::Server;

const CHANNEL_MAX: u16 = 2047;
const WRITE_SIZE: usize = 64 * 1024;
const CAPABILITIES: [&str; 6] = [
    "publisher_confirms",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "authentication_failure_close",
    "per_consumer_qos",
];

#[derive(Default)]
struct Queue {
    name: Vec<u8>,
    published: AtomicU64,
    delivered: AtomicU64,
    message_size: AtomicUsize,
}

impl Queue {
    fn depth(&self) -> u32 {
        self.published.load(Relaxed).saturating_sub(self.delivered.load(Relaxed)) as u32
    }
}

#[derive(Default)]
struct Queues(Mutex<HashMap<Vec<u8>, Arc<Queue>>>);

impl Queues {
    fn named(&self, name: &[u8]) -> Arc<Queue> {
        let mut queues = self.0.lock().expect("no holder panics");
        queues
            .entry(name.to_vec())
            .or_insert_with(|| Arc::new(Queue { name: name.to_vec(), ..Queue::default() }))
            .clone()
    }

    fn delete(&self, name: &[u8]) {
        self.0.lock().expect("no holder panics").remove(name);
    }
}

struct Consumer {
    queue: Arc<Queue>,
    message: Message,
    tag_at: usize,
    window: u64,
}

#[derive(Default)]
struct Channel {
    /// Where the last publish went.
    queue: Arc<Queue>,
    body_left: usize,
    confirming: bool,
    published: u64,
    confirmed: u64,
    prefetch: u16,
    consumer: Option<Consumer>,
    delivered: u64,
    acked: u64,
}

impl Channel {
    /// Adds one delivery, if the queue has one and the prefetch allows it.
    fn deliver(&mut self, out: &mut Vec<u8>) -> bool {
        let Some(Consumer { queue, message, tag_at, window }) = &self.consumer else { return false };
        if queue.depth() == 0 || self.delivered - self.acked >= *window {
            return false;
        }
        self.delivered += 1;
        let copy = message.put(out, queue.delivered.fetch_add(1, Relaxed));
        copy[*tag_at..][..8].copy_from_slice(&self.delivered.to_be_bytes());
        true
    }
}

pub fn start() -> Result<Server> {
    let queues = Arc::new(Queues::default());
    Server::start(move |socket| Session::default().serve(&socket, &queues))
}

#[derive(Default)]
struct Session {
    /// By number.
    channels: Vec<Option<Channel>>,
    /// The channels that may have a confirm or a delivery to send.
    stirred: Vec<u16>,
    out: Vec<u8>,
}

impl Session {
    fn serve(mut self, mut socket: &TcpStream, queues: &Queues) -> Result<()> {
        let mut header = [0; 8];
        socket.read_exact(&mut header)?;
        ensure!(header == PROTOCOL_HEADER, "wrong protocol header");
        let greeting = [Octet(0), Octet(9), Blob(&server_properties()), Blob(b"PLAIN AMQPLAIN"), Blob(b"en_US")];
        put_method(&mut self.out, 0, START, &greeting);
        let mut inbox = Inbox::new();
        loop {
            if !inbox.has_frame() {
                self.send(socket)?;
            }
            if let Err(error) = self.handle(inbox.next(socket)?, queues) {
                let text = format!("NOT_IMPLEMENTED - {error}");
                put_method(&mut self.out, 0, CLOSE, &[Short(540), Name(text.as_bytes()), Short(0), Short(0)]);
                return Ok(socket.write_all(&self.out)?);
            }
        }
    }

    fn send(&mut self, mut socket: &TcpStream) -> Result<()> {
        for number in self.stirred.drain(..) {
            let Some(channel) = &mut self.channels[usize::from(number)] else { continue };
            if channel.confirmed < channel.published {
                channel.confirmed = channel.published;
                put_method(&mut self.out, number, ACK, &[LongLong(channel.confirmed), Octet(1)]);
            }
            while channel.deliver(&mut self.out) {
                if self.out.len() >= WRITE_SIZE {
                    socket.write_all(&self.out)?;
                    self.out.clear();
                }
            }
        }
        socket.write_all(&self.out)?;
        self.out.clear();
        Ok(())
    }

    fn channel(&mut self, number: u16) -> Result<&mut Channel> {
        self.channels.get_mut(usize::from(number)).and_then(Option::as_mut).context("the channel is not open")
    }

    fn stir(&mut self, number: u16) {
        if self.stirred.last() != Some(&number) {
            self.stirred.push(number);
        }
    }

    fn handle(&mut self, Frame { kind, channel: number, mut payload }: Frame, queues: &Queues) -> Result<()> {
        match kind {
            METHOD => return self.method(number, payload, queues),
            HEARTBEAT => put_frame(&mut self.out, HEARTBEAT, 0, |_| {}),
            HEADER => {
                let channel = self.channel(number)?;
                ensure!(channel.body_left == 0, "a body was cut short");
                channel.body_left = payload.body_size()?;
                ensure!(channel.body_left >= 8, "a body has no room for its number");
                channel.queue.message_size.store(channel.body_left, Relaxed);
            }
            BODY => {
                let channel = self.channel(number)?;
                channel.body_left = channel.body_left.checked_sub(payload.0.len()).context("a body is too long")?;
                if channel.body_left == 0 {
                    channel.queue.published.fetch_add(1, Relaxed);
                    if channel.confirming {
                        channel.published += 1;
                        self.stir(number);
                    }
                }
            }
            _ => bail!("frame type {kind}"),
        }
        Ok(())
    }

    fn method(&mut self, number: u16, mut payload: Payload, queues: &Queues) -> Result<()> {
        let method = payload.method()?;
        let reply = |out: &mut Vec<u8>, fields: &[Field]| put_method(out, number, reply_to(method), fields);
        if matches!(method, PUBLISH | QUEUE_DECLARE | QUEUE_DELETE | CONSUME) {
            let _ticket = payload.short()?;
        }
        match method {
            PUBLISH => {
                let (_exchange, routing_key) = (payload.name()?, payload.name()?);
                let channel = self.channel(number)?;
                if channel.queue.name != routing_key {
                    channel.queue = queues.named(routing_key);
                }
            }
            ACK => {
                let channel = self.channel(number)?;
                let (tag, multiple) = (payload.long_long()?, payload.octet()? != 0);
                channel.acked = if multiple { tag } else { channel.acked + 1 };
                ensure!(channel.acked <= channel.delivered, "unknown delivery tag {tag}");
                self.stir(number);
            }
            START_OK => put_method(&mut self.out, 0, TUNE, &[Short(CHANNEL_MAX), Long(FRAME_MAX as u32), Short(60)]),
            TUNE_OK => {}
            OPEN => reply(&mut self.out, &[Name(b"")]),
            CLOSE => reply(&mut self.out, &[]),
            CHANNEL_OPEN => {
                let index = usize::from(number);
                self.channels.resize_with(self.channels.len().max(index + 1), || None);
                ensure!(self.channels[index].replace(Channel::default()).is_none(), "the channel is open");
                reply(&mut self.out, &[Blob(b"")]);
            }
            CHANNEL_CLOSE => {
                self.channel(number)?;
                self.channels[usize::from(number)] = None;
                reply(&mut self.out, &[]);
            }
            FLOW => reply(&mut self.out, &[Octet(1)]),
            CONFIRM_SELECT => {
                self.channel(number)?.confirming = true;
                if payload.octet()? == 0 {
                    reply(&mut self.out, &[]);
                }
            }
            QOS => {
                let _size = payload.long()?;
                self.channel(number)?.prefetch = payload.short()?;
                reply(&mut self.out, &[]);
            }
            QUEUE_DECLARE => {
                let queue = queues.named(payload.name()?);
                reply(&mut self.out, &[Name(&queue.name), Long(queue.depth()), Long(0)]);
            }
            QUEUE_DELETE => {
                queues.delete(payload.name()?);
                reply(&mut self.out, &[Long(0)]);
            }
            CONSUME => {
                let (queue, tag) = (queues.named(payload.name()?), payload.name()?);
                let no_ack = payload.octet()? & 2 != 0;
                let fields = [Name(tag), LongLong(0), Octet(0), Name(b""), Name(&queue.name)];
                let message = Message::new(number, DELIVER, &fields, queue.message_size.load(Relaxed).max(8));
                let channel = self.channel(number)?;
                let window = if no_ack || channel.prefetch == 0 { u64::MAX } else { channel.prefetch.into() };
                // After the frame header, the method numbers and the consumer tag.
                channel.consumer = Some(Consumer { queue, message, tag_at: 7 + 4 + 1 + tag.len(), window });
                reply(&mut self.out, &[Name(tag)]);
                self.stir(number);
            }
            CANCEL => {
                self.channel(number)?.consumer = None;
                reply(&mut self.out, &[Name(payload.name()?)]);
            }
            _ => bail!("method {method:?}"),
        }
        Ok(())
    }
}

fn server_properties() -> Vec<u8> {
    let mut capabilities = Vec::new();
    for capability in CAPABILITIES {
        put_fields(&mut capabilities, &[Name(capability.as_bytes()), Octet(b't'), Octet(1)]);
    }
    let mut properties = Vec::new();
    put_fields(&mut properties, &[Name(b"capabilities"), Octet(b'F'), Blob(&capabilities)]);
    put_fields(&mut properties, &[Name(b"product"), Octet(b'S'), Blob(b"null broker")]);
    properties
}
