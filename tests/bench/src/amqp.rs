//! As much of AMQP 0-9-1 as the load generator and the null broker need. It shares no code with the proxy.

use std::io::Read;
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};

pub const PROTOCOL_HEADER: &[u8] = b"AMQP\0\0\x09\x01";
pub const FRAME_MAX: usize = 128 * 1024;
const FRAME_END: u8 = 0xce;
const FRAME_OVERHEAD: usize = 8;
const LARGEST_READ: usize = 256 * 1024;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;

/// A class and a method number.
pub type MethodId = (u16, u16);

pub const START: MethodId = (10, 10);
pub const START_OK: MethodId = (10, 11);
pub const TUNE: MethodId = (10, 30);
pub const TUNE_OK: MethodId = (10, 31);
pub const OPEN: MethodId = (10, 40);
pub const CLOSE: MethodId = (10, 50);
pub const CHANNEL_OPEN: MethodId = (20, 10);
pub const FLOW: MethodId = (20, 20);
pub const CHANNEL_CLOSE: MethodId = (20, 40);
pub const EXCHANGE_DECLARE: MethodId = (40, 10);
pub const EXCHANGE_DELETE: MethodId = (40, 20);
pub const QUEUE_DECLARE: MethodId = (50, 10);
pub const QUEUE_BIND: MethodId = (50, 20);
pub const QUEUE_PURGE: MethodId = (50, 30);
pub const QUEUE_DELETE: MethodId = (50, 40);
pub const QOS: MethodId = (60, 10);
pub const CONSUME: MethodId = (60, 20);
pub const CANCEL: MethodId = (60, 30);
pub const PUBLISH: MethodId = (60, 40);
pub const DELIVER: MethodId = (60, 60);
pub const ACK: MethodId = (60, 80);
pub const NACK: MethodId = (60, 120);
pub const CONFIRM_SELECT: MethodId = (85, 10);

pub fn reply_to((class, method): MethodId) -> MethodId {
    (class, method + 1)
}

/// One argument of a method. Bits go in an octet.
#[derive(Clone, Copy)]
pub enum Field<'a> {
    Octet(u8),
    Short(u16),
    Long(u32),
    LongLong(u64),
    Name(&'a [u8]),
    /// A long string, or the entries of a table.
    Blob(&'a [u8]),
}

pub fn put_frame(out: &mut Vec<u8>, kind: u8, channel: u16, payload: impl FnOnce(&mut Vec<u8>)) {
    let [high, low] = channel.to_be_bytes();
    out.extend_from_slice(&[kind, high, low, 0, 0, 0, 0]);
    let start = out.len();
    payload(out);
    let size = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&size.to_be_bytes());
    out.push(FRAME_END);
}

pub fn put_fields(out: &mut Vec<u8>, fields: &[Field]) {
    for field in fields {
        match *field {
            Field::Octet(value) => out.push(value),
            Field::Short(value) => out.extend_from_slice(&value.to_be_bytes()),
            Field::Long(value) => out.extend_from_slice(&value.to_be_bytes()),
            Field::LongLong(value) => out.extend_from_slice(&value.to_be_bytes()),
            Field::Name(text) => {
                out.push(text.len() as u8);
                out.extend_from_slice(text);
            }
            Field::Blob(bytes) => {
                out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
                out.extend_from_slice(bytes);
            }
        }
    }
}

pub fn put_method(out: &mut Vec<u8>, channel: u16, (class, method): MethodId, fields: &[Field]) {
    put_frame(out, METHOD, channel, |out| {
        put_fields(out, &[Field::Short(class), Field::Short(method)]);
        put_fields(out, fields);
    });
}

/// An encoded message whose body starts with its number.
pub struct Message {
    pub bytes: Vec<u8>,
    number_at: usize,
}

impl Message {
    /// `size` is 8 at least.
    pub fn new(channel: u16, method: MethodId, fields: &[Field], size: usize) -> Self {
        use Field::*;
        const CONTENT_TYPE_AND_DELIVERY_MODE: u16 = 0x9000;
        let mut bytes = Vec::new();
        put_method(&mut bytes, channel, method, fields);
        put_frame(&mut bytes, HEADER, channel, |out| {
            put_fields(out, &[Short(60), Short(0), LongLong(size as u64)]);
            put_fields(out, &[Short(CONTENT_TYPE_AND_DELIVERY_MODE), Name(b"text/plain"), Octet(1)]);
        });
        let number_at = bytes.len() + FRAME_OVERHEAD - 1;
        for part in vec![b'x'; size].chunks(FRAME_MAX - FRAME_OVERHEAD) {
            put_frame(&mut bytes, BODY, channel, |out| out.extend_from_slice(part));
        }
        Self { bytes, number_at }
    }

    /// Appends a copy that bears `number`, and returns it.
    pub fn put<'a>(&self, out: &'a mut Vec<u8>, number: u64) -> &'a mut [u8] {
        let start = out.len();
        out.extend_from_slice(&self.bytes);
        let copy = &mut out[start..];
        copy[self.number_at..][..8].copy_from_slice(&number.to_be_bytes());
        copy
    }
}

/// The unread part of a frame's payload.
pub struct Payload<'a>(pub &'a [u8]);

impl<'a> Payload<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).context("a frame is too short")
    }

    pub fn octet(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    pub fn short(&mut self) -> Result<u16> {
        Ok(u16::from_be_bytes(self.take(2)?.try_into()?))
    }

    pub fn long(&mut self) -> Result<u32> {
        Ok(u32::from_be_bytes(self.take(4)?.try_into()?))
    }

    pub fn long_long(&mut self) -> Result<u64> {
        Ok(u64::from_be_bytes(self.take(8)?.try_into()?))
    }

    pub fn name(&mut self) -> Result<&'a [u8]> {
        let length = self.octet()?;
        self.take(length.into())
    }

    pub fn method(&mut self) -> Result<MethodId> {
        Ok((self.short()?, self.short()?))
    }

    /// From a content header.
    pub fn body_size(&mut self) -> Result<usize> {
        self.take(4)?;
        Ok(self.long_long()? as usize)
    }
}

pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: Payload<'a>,
}

/// Starts small, since there may be ten thousand, and grows with the traffic.
pub struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    pub fn new() -> Self {
        Self { bytes: vec![0; 1024], start: 0, end: 0 }
    }

    /// The size of the first frame, if all of it is here.
    fn whole_frame(&self) -> Option<usize> {
        let unread = &self.bytes[self.start..self.end];
        let &[_, _, _, a, b, c, d] = unread.first_chunk()?;
        Some(u32::from_be_bytes([a, b, c, d]) as usize + FRAME_OVERHEAD).filter(|&size| size <= unread.len())
    }

    pub fn has_frame(&self) -> bool {
        self.whole_frame().is_some()
    }

    fn fill(&mut self, mut socket: &TcpStream) -> Result<()> {
        if self.end == self.bytes.len() && self.end < LARGEST_READ {
            self.bytes.resize(self.end * 2, 0);
        }
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        ensure!(self.end < FRAME_MAX, "a frame is larger than frame_max");
        let count = socket.read(&mut self.bytes[self.end..]).context("waiting for a frame")?;
        ensure!(count > 0, "the connection was closed");
        self.end += count;
        Ok(())
    }

    /// Waits for a frame that is not a heartbeat.
    pub fn next_busy(&mut self, socket: &TcpStream) -> Result<Frame<'_>> {
        loop {
            let size = self.wait(socket)?;
            if self.bytes[self.start] != HEARTBEAT {
                return self.take(size);
            }
            self.start += size;
        }
    }

    pub fn next(&mut self, socket: &TcpStream) -> Result<Frame<'_>> {
        let size = self.wait(socket)?;
        self.take(size)
    }

    fn wait(&mut self, socket: &TcpStream) -> Result<usize> {
        loop {
            match self.whole_frame() {
                Some(size) => return Ok(size),
                None => self.fill(socket)?,
            }
        }
    }

    fn take(&mut self, size: usize) -> Result<Frame<'_>> {
        let frame = &self.bytes[self.start..][..size];
        self.start += size;
        ensure!(frame[size - 1] == FRAME_END, "a frame has no end marker");
        let channel = u16::from_be_bytes([frame[1], frame[2]]);
        Ok(Frame { kind: frame[0], channel, payload: Payload(&frame[7..size - 1]) })
    }
}
