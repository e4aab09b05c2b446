//! Whole messages. Only whole ones are forwarded, so a peer that dies half-way harms nobody.

use bytes::{BufMut, BytesMut};

use crate::buffer::{self, Outbox};
use crate::charge::{self, Charge};
use crate::frame::{
    self, Body, ContentHeader, FRAME_END, Frame, Kind, Method, OVERHEAD, PREFIX_LEN, Parsed, Properties,
};
use crate::rabbitmq::errors::{BODY_TOO_LONG, EXPECTED_BODY, EXPECTED_HEADER};

/// A chunk becomes one body frame of RabbitMQ's default frame_max.
const CHUNK_PAYLOAD: usize = buffer::LARGE - OVERHEAD;
/// What a queued message costs beyond its bytes.
pub const BOOKKEEPING: usize = 256;

/// Frames and messages that have begun to arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unfinished {
    /// The memory that they take.
    pub held: usize,
    /// The bytes that they are known to lack.
    pub missing: usize,
}

impl Unfinished {
    pub fn add(&mut self, other: Self) {
        (self.held, self.missing) = (self.held + other.held, self.missing + other.missing);
    }

    pub fn remove(&mut self, other: Self) {
        (self.held, self.missing) = (self.held - other.held, self.missing - other.missing);
    }
}

/// A message where it lies: in the bytes just read, or in a `Message`.
pub struct Content<'a> {
    /// The payload of its method frame.
    pub method: &'a [u8],
    pub properties: &'a [u8],
    pub size: u64,
    storage: Storage<'a>,
}

enum Storage<'a> {
    Borrowed(Body<'a>),
    /// The checked header and body frames as they arrived, which still match the properties and size.
    Received(&'a [u8]),
    /// These can be moved on instead of copied.
    Chunks(&'a mut Vec<BytesMut>),
}

impl<'a> Content<'a> {
    pub fn new(method: &'a [u8], properties: &'a [u8], body: &'a [u8]) -> Self {
        Self { method, properties, size: body.len() as u64, storage: Storage::Borrowed(Body::Plain(body)) }
    }

    /// The message whose header and body frames follow `method` directly and completely, and the
    /// bytes after it. Anything else, errors included, is left to an `Assembly`.
    #[inline(always)]
    pub fn following(method: Frame<'a>, rest: &'a [u8], max_payload: u32) -> Option<(Self, &'a [u8])> {
        let next = |bytes, kind| match Frame::parse(bytes, max_payload) {
            Ok(Parsed::Frame(frame, rest)) if frame.kind == kind && frame.channel == method.channel => {
                Some((frame.payload, rest))
            }
            _ => None,
        };
        let received = rest;
        let (header, frames) = next(rest, Kind::Header)?;
        let ContentHeader { body_size: size, properties } = ContentHeader::parse(header).ok()?;
        let (mut missing, mut rest) = (size, frames);
        while missing > 0 {
            let (piece, after) = next(rest, Kind::Body)?;
            missing = missing.checked_sub(piece.len() as u64)?;
            rest = after;
        }
        let storage = Storage::Received(&received[..received.len() - rest.len()]);
        Some((Self { method: method.payload, properties, size, storage }, rest))
    }

    /// `frames` are its checked header and body frames.
    #[inline(always)]
    pub fn received(method: &'a [u8], header: ContentHeader<'a>, frames: &'a [u8]) -> Self {
        Self { method, properties: header.properties, size: header.body_size, storage: Storage::Received(frames) }
    }

    /// The messages that `frames` starts with, which have been checked.
    pub fn all_in(mut frames: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let Ok(Parsed::Frame(method, rest)) = Frame::parse(frames, u32::MAX) else { return None };
            let content;
            (content, frames) = Self::following(method, rest, u32::MAX)?;
            Some(content)
        })
    }

    /// On channel 0, for `all_in` to read.
    pub fn to_frames(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.framed_len());
        self.append_frames(&mut out);
        out
    }

    pub fn append_frames(&self, out: &mut Vec<u8>) {
        self.encode_head(0, out);
        self.body().pieces().for_each(|payload| Frame { kind: Kind::Body, channel: 0, payload }.encode(out));
    }

    /// The length of `to_frames`.
    pub fn framed_len(&self) -> usize {
        self.method.len() + self.header_len() + self.size as usize + (2 + self.body().pieces().count()) * OVERHEAD
    }

    /// The method and header frames.
    #[inline]
    fn encode_head(&self, channel: u16, out: &mut impl BufMut) {
        Frame { kind: Kind::Method, channel, payload: self.method }.encode(out);
        out.put_slice(&frame::prefix(Kind::Header, channel, self.header_len()));
        ContentHeader { body_size: self.size, properties: self.properties }.encode(out);
        out.put_u8(FRAME_END);
    }

    #[inline]
    pub fn body(&self) -> Body<'_> {
        match &self.storage {
            Storage::Borrowed(body) => *body,
            Storage::Received(frames) => self.body_in(frames),
            Storage::Chunks(chunks) => Body::Chunked(chunks),
        }
    }

    #[inline]
    fn body_in(&self, received: &'a [u8]) -> Body<'a> {
        Body::Framed(&received[self.header_len() + OVERHEAD..])
    }

    /// The same body, or `body`, under another method and other properties.
    pub fn with<'b>(self, method: &'b [u8], properties: &'b [u8], body: Option<&'b [u8]>) -> Content<'b>
    where
        'a: 'b,
    {
        let header_end = self.header_len() + OVERHEAD;
        let (size, storage) = match (body, self.storage) {
            (Some(body), _) => (body.len() as u64, Storage::Borrowed(Body::Plain(body))),
            (None, Storage::Received(frames)) => (self.size, Storage::Borrowed(Body::Framed(&frames[header_end..]))),
            (None, Storage::Borrowed(body)) => (self.size, Storage::Borrowed(body)),
            (None, Storage::Chunks(chunks)) => (self.size, Storage::Chunks(chunks)),
        };
        Content { method, properties, size, storage }
    }

    #[inline(always)]
    pub fn edited<'b>(self, edit: Option<&'b Edit>) -> Content<'b>
    where
        'a: 'b,
    {
        match edit {
            Some(edit) => self.with(&edit.method, &edit.properties, edit.body.as_deref()),
            None => self,
        }
    }

    #[inline]
    pub fn header_len(&self) -> usize {
        ContentHeader::FIXED_LEN + self.properties.len()
    }

    pub fn into_owned(self) -> Box<Message> {
        let mut message = Message::start(self.method);
        message.describe(ContentHeader { body_size: self.size, properties: self.properties });
        match self.storage {
            Storage::Chunks(chunks) => {
                message.chunks = std::mem::take(chunks);
                message.missing = 0;
                message.charge.add(message.chunks.iter().map(BytesMut::capacity).sum());
            }
            _ => self.body().pieces().for_each(|piece| message.append(piece)),
        }
        Box::new(message)
    }

    /// The usual small message is copied as it came, and only its channel numbers are changed.
    #[inline(always)]
    pub fn write_to(self, outbox: &mut Outbox, channel: u16, frame_max: u32) {
        let (header_end, body_len) = (self.header_len() + OVERHEAD, self.size as usize + OVERHEAD);
        let Storage::Received(frames) = self.storage else { return self.reframe(outbox, channel, frame_max) };
        let one_body_frame = frames.len() == header_end + body_len;
        if !one_body_frame || body_len > (frame_max as usize).min(buffer::LARGE / 8) {
            return self.reframe(outbox, channel, frame_max);
        }
        outbox.write(
            self.method.len() + OVERHEAD + frames.len(),
            #[inline(always)]
            |out| {
                Frame { kind: Kind::Method, channel, payload: self.method }.encode(out);
                let start = out.len();
                out.extend_from_slice(frames);
                for frame in [start, start + header_end] {
                    out[frame + 1..frame + 3].copy_from_slice(&channel.to_be_bytes());
                }
            },
        );
    }

    /// Bodies are cut to `frame_max`. A header cannot be cut, so like the broker we send it whole.
    fn reframe(self, outbox: &mut Outbox, channel: u16, frame_max: u32) {
        outbox.write(self.method.len() + self.header_len() + 2 * OVERHEAD, |out| self.encode_head(channel, out));
        let most = frame_max as usize - OVERHEAD;
        let write_body = |piece: &[u8], outbox: &mut Outbox| {
            for payload in piece.chunks(most) {
                outbox.write(payload.len() + OVERHEAD, |out| Frame { kind: Kind::Body, channel, payload }.encode(out));
            }
        };
        match self.storage {
            Storage::Chunks(chunks) if self.size as usize >= buffer::LARGE / 8 && most >= CHUNK_PAYLOAD => {
                for mut chunk in chunks.drain(..) {
                    let prefix = frame::prefix(Kind::Body, channel, chunk.len() - PREFIX_LEN);
                    chunk[..PREFIX_LEN].copy_from_slice(&prefix);
                    chunk.extend_from_slice(&[FRAME_END]);
                    outbox.adopt(chunk);
                }
            }
            // Each is freed as it is copied, so that a large message is never there twice.
            Storage::Chunks(chunks) => {
                for chunk in chunks.drain(..) {
                    write_body(&chunk[PREFIX_LEN..], outbox);
                    buffer::recycle(chunk);
                }
            }
            _ => self.body().pieces().for_each(|piece| write_body(piece, outbox)),
        }
    }
}

/// Other parts for a message. Its body stays where it lies unless there is a new one.
pub struct Edit {
    pub method: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Option<Vec<u8>>,
}

impl Edit {
    #[cold]
    pub fn mapping(content: &Content, names: crate::names::Translator) -> Result<Self, String> {
        names.message(content.method, content.properties).map(|(method, properties)| Self {
            method,
            properties,
            body: None,
        })
    }

    /// Translates a queue's name where a message can hold one. None if it holds none.
    #[cold]
    pub fn renaming<'a>(content: &'a Content, translate: impl Fn(&[u8]) -> Option<&'a [u8]>) -> Option<Self> {
        let (mut method, mut properties) =
            (Method::parse(content.method).ok()?, Properties::parse(content.properties).ok()?);
        let (exchange, routing_key) = method.route_mut()?;
        let new_key = translate(routing_key).filter(|_| exchange.is_empty());
        let new_reply_to = properties.reply_to.and_then(translate);
        new_key.or(new_reply_to)?;
        *routing_key = new_key.unwrap_or(routing_key);
        properties.reply_to = new_reply_to.or(properties.reply_to);
        Some(Self { method: method.to_vec(), properties: properties.to_vec(), body: None })
    }
}

/// A message that has to wait, or is still arriving.
pub struct Message {
    /// The method's payload, then the properties.
    head: Vec<u8>,
    method_len: usize,
    size: u64,
    missing: u64,
    chunks: Vec<BytesMut>,
    charge: Charge,
}

impl Message {
    fn start(method: &[u8]) -> Self {
        let charge = Charge::of(BOOKKEEPING + charge::allocation(method.len()));
        Self { head: method.to_vec(), method_len: method.len(), size: 0, missing: 0, chunks: Vec::new(), charge }
    }

    fn describe(&mut self, header: ContentHeader) {
        self.head.reserve_exact(header.properties.len());
        self.head.extend_from_slice(header.properties);
        self.charge.set(BOOKKEEPING + charge::allocation(self.head.len()));
        (self.size, self.missing) = (header.body_size, header.body_size);
    }

    /// Memory is taken as bytes arrive, never on the header's word alone.
    fn append(&mut self, mut piece: &[u8]) {
        while !piece.is_empty() {
            if self.chunks.last().is_none_or(|last| last.len() == PREFIX_LEN + CHUNK_PAYLOAD) {
                self.chunks.push(BytesMut::new());
            }
            let Some(last) = self.chunks.last_mut() else { return };
            let (filled, capacity) = (last.len().max(PREFIX_LEN), last.capacity());
            let (now, later) = piece.split_at(piece.len().min(PREFIX_LEN + CHUNK_PAYLOAD - filled));
            // With the room for a frame's prefix and end.
            let most =
                (filled as u64).saturating_add(self.missing).min((PREFIX_LEN + CHUNK_PAYLOAD) as u64) as usize + 1;
            buffer::grow(last, filled - last.len() + now.len() + 1, most);
            self.charge.add(last.capacity() - capacity);
            last.resize(filled, 0);
            last.extend_from_slice(now);
            self.missing -= now.len() as u64;
            piece = later;
        }
    }

    pub fn method(&self) -> &[u8] {
        &self.head[..self.method_len]
    }

    pub fn content(&mut self) -> Content<'_> {
        let (method, properties) = self.head.split_at(self.method_len);
        Content { method, properties, size: self.size, storage: Storage::Chunks(&mut self.chunks) }
    }

    pub fn weight(&self) -> usize {
        self.charge.bytes()
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        BOOKKEEPING + charge::allocation(self.head.len()) + self.chunks.iter().map(BytesMut::capacity).sum::<usize>()
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        self.chunks.drain(..).for_each(buffer::recycle);
    }
}

/// A message whose frames arrive apart.
pub struct Assembly {
    message: Message,
    has_header: bool,
    discarded: bool,
}

impl Assembly {
    pub fn start(method: &[u8]) -> Box<Self> {
        Box::new(Self { message: Message::start(method), has_header: false, discarded: false })
    }

    /// Takes the next frame, or says what was expected in its place.
    pub fn take(&mut self, frame: Frame) -> Result<(), &'static str> {
        match (self.has_header, frame.kind) {
            (false, Kind::Header) => {
                let header = ContentHeader::parse(frame.payload).map_err(|_| EXPECTED_HEADER)?;
                self.message.describe(header);
                self.has_header = true;
            }
            (false, _) => return Err(EXPECTED_HEADER),
            (true, Kind::Body) if frame.payload.len() as u64 > self.message.missing => {
                return Err(BODY_TOO_LONG);
            }
            (true, Kind::Body) if self.discarded => self.message.missing -= frame.payload.len() as u64,
            (true, Kind::Body) => self.message.append(frame.payload),
            (true, _) => return Err(EXPECTED_BODY),
        }
        Ok(())
    }

    /// Its remaining frames are followed but not kept.
    pub fn discard(&mut self) {
        self.discarded = true;
        self.message.charge.remove(self.message.chunks.drain(..).map(|chunk| chunk.capacity()).sum());
    }

    pub fn is_discarded(&self) -> bool {
        self.discarded
    }

    pub fn content(&mut self) -> Content<'_> {
        self.message.content()
    }

    pub fn unfinished(&self) -> Unfinished {
        // No broker takes a larger message, and sums must not overflow on a header's word.
        let missing = if self.discarded { 0 } else { self.message.missing.min(1 << 31) as usize };
        Unfinished { held: self.message.weight(), missing }
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.message.recount()
    }

    pub fn is_whole(&self) -> bool {
        self.has_header && self.message.missing == 0
    }
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;

    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const METHOD: Frame = Frame { kind: Kind::Method, channel: 1, payload: b"method" };
    const PROPERTIES: &[u8] = b"properties";

    /// The header and body frames, with bodies of these lengths in turn.
    fn frames(declared: usize, mut body: &[u8], lengths: &[usize]) -> Vec<u8> {
        let (mut header, mut bytes) = (Vec::new(), Vec::new());
        ContentHeader { body_size: declared as u64, properties: PROPERTIES }.encode(&mut header);
        Frame { kind: Kind::Header, channel: 1, payload: &header }.encode(&mut bytes);
        for &len in lengths.iter().cycle() {
            let Some(payload @ [_, ..]) = body.split_off(..len.min(body.len())) else { break };
            Frame { kind: Kind::Body, channel: 1, payload }.encode(&mut bytes);
        }
        bytes
    }

    /// Refuses a frame that is over `frame_max`, or that comes after the message is whole.
    fn assemble(mut bytes: &[u8], frame_max: u32) -> Result<Box<Assembly>, &'static str> {
        let mut assembly = Assembly::start(METHOD.payload);
        while let Parsed::Frame(frame, rest) = Frame::parse(bytes, frame_max - OVERHEAD as u32).unwrap() {
            assert!(!assembly.is_whole());
            assembly.take(frame)?;
            bytes = rest;
        }
        Ok(assembly)
    }

    fn written(content: Content, frame_max: u32) -> Vec<u8> {
        let (mut outbox, mut slices) = (Outbox::default(), [IoSlice::new(&[]); 32]);
        content.write_to(&mut outbox, 1, frame_max);
        let used = outbox.slices(&mut slices);
        slices[..used].iter().map(|slice| &**slice).collect::<Vec<_>>().concat()
    }

    fn sizes() -> impl Strategy<Value = usize> {
        let near = |size: usize| size - 2..size + 3;
        prop_oneof![0..3usize, 0..9000usize, near(buffer::LARGE / 8), near(CHUNK_PAYLOAD), near(2 * CHUNK_PAYLOAD)]
    }

    proptest! {
        #[test]
        fn a_message_leaves_as_it_came_however_it_was_cut(
            size in sizes(),
            lengths in prop::collection::vec(prop_oneof![100..5000usize, 5000..200_000usize], 1..4),
            frame_max in select(&[4096, 131_072][..]),
        ) {
            let body: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
            let input = frames(size, &body, &lengths);
            let in_place = || Content::following(METHOD, &input, u32::MAX).unwrap().0;
            let (mut assembled, mut kept) = (assemble(&input, u32::MAX).unwrap(), in_place().into_owned());
            for content in [in_place(), assembled.message.content(), kept.content()] {
                let output = written(content, frame_max);
                let Ok(Parsed::Frame(METHOD, rest)) = Frame::parse(&output, frame_max) else { panic!("no method") };
                let mut again = assemble(rest, frame_max).unwrap();
                prop_assert!(again.is_whole());
                let content = again.message.content();
                prop_assert!(content.properties == PROPERTIES && content.body().to_vec() == body);
            }
            drop((assembled, kept));
            prop_assert_eq!(crate::charge::held().buffers, 0);
        }

        #[test]
        fn a_body_of_the_wrong_size_is_never_whole(declared in 1..300usize, actual in 0..300usize) {
            let input = frames(declared, &vec![0; actual], &[300]);
            prop_assert_eq!(Content::following(METHOD, &input, u32::MAX).is_some(), actual == declared);
            let whole = assemble(&input, u32::MAX).ok().map(|assembly| assembly.is_whole());
            prop_assert_eq!(whole, (actual <= declared).then_some(actual == declared));
        }
    }
}
