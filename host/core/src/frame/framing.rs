//! One frame: its type, channel, size, payload and end byte.

use bytes::BufMut;

use super::wire::Malformed;

pub const FRAME_END: u8 = 0xce;
/// Type, channel and size.
pub const PREFIX_LEN: usize = 7;
/// The prefix and the end byte.
pub const OVERHEAD: usize = PREFIX_LEN + 1;
pub const MIN_FRAME_MAX: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub channel: u16,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// A frame, and what follows it.
    Frame(Frame<'a>, &'a [u8]),
    /// At least this many more bytes are needed.
    Missing(usize),
}

impl<'a> Frame<'a> {
    /// Reads the frame at the start of `bytes`. A bad type or size is refused from the prefix alone.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], max_payload: u32) -> Result<Parsed<'a>, Malformed> {
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = bytes.split_first_chunk::<PREFIX_LEN>() else {
            return Ok(Parsed::Missing(PREFIX_LEN - bytes.len()));
        };
        let kind = match kind {
            1 => Kind::Method,
            2 => Kind::Header,
            3 => Kind::Body,
            8 => Kind::Heartbeat,
            other => return Err(Malformed::FrameType(other)),
        };
        let size = u32::from_be_bytes([s0, s1, s2, s3]);
        if size > max_payload {
            return Err(Malformed::FrameTooLarge(size));
        }
        match rest.split_at_checked(size as usize) {
            Some((payload, [FRAME_END, rest @ ..])) => {
                Ok(Parsed::Frame(Self { kind, channel: u16::from_be_bytes([c0, c1]), payload }, rest))
            }
            Some((_, [_, ..])) => Err(Malformed::FrameEnd),
            _ => Ok(Parsed::Missing(size as usize + 1 - rest.len())),
        }
    }

    #[inline]
    pub fn encode(&self, out: &mut impl BufMut) {
        out.put_slice(&prefix(self.kind, self.channel, self.payload.len()));
        out.put_slice(self.payload);
        out.put_u8(FRAME_END);
    }
}

#[inline]
pub fn prefix(kind: Kind, channel: u16, payload_len: usize) -> [u8; PREFIX_LEN] {
    let ([c0, c1], [s0, s1, s2, s3]) = (channel.to_be_bytes(), (payload_len as u32).to_be_bytes());
    [kind as u8, c0, c1, s0, s1, s2, s3]
}

/// How many more bytes the frame needs at least. None if it is whole or malformed.
pub fn missing(start: &[u8]) -> Option<usize> {
    if let Ok(Parsed::Missing(missing)) = Frame::parse(start, u32::MAX) { Some(missing) } else { None }
}
