//! AMQP's primitive types.

use std::fmt;

use bytes::BufMut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    FrameType(u8),
    FrameTooLarge(u32),
    FrameEnd,
    Truncated,
    TrailingBytes,
    UnknownMethod(u16, u16),
    FieldType(u8),
    NotFinite,
    TooDeep,
    NotUtf8,
    ContentClass,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::FrameType(kind) => write!(f, "unknown frame type {kind}"),
            Self::FrameTooLarge(size) => write!(f, "frame_too_large: {size} bytes is over frame_max"),
            Self::FrameEnd => f.write_str("invalid_frame_end_marker"),
            Self::Truncated => f.write_str("it ends too early"),
            Self::TrailingBytes => f.write_str("it has trailing bytes"),
            Self::UnknownMethod(class, method) => write!(f, "unknown method {class}/{method}"),
            Self::FieldType(kind) => write!(f, "unknown field type '{}' in a table", kind.escape_ascii()),
            Self::NotFinite => f.write_str("NaN or infinity in a table"),
            Self::TooDeep => f.write_str("tables are nested deeper than limits.table_depth"),
            Self::NotUtf8 => f.write_str("Malformed UTF-8 in shortstr"),
            Self::ContentClass => f.write_str("expected content header for class 60 with weight 0"),
        }
    }
}

impl std::error::Error for Malformed {}

#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        let (head, rest) = self.0.split_at_checked(len).ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(head)
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline(always)]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline(always)]
    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline(always)]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline(always)]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    #[inline(always)]
    pub fn short(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u8()?;
        self.take(len.into())
    }

    #[inline(always)]
    pub fn long(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u32()?;
        self.take(len as usize)
    }

    #[inline(always)]
    pub fn finish(self) -> Result<(), Malformed> {
        if self.0.is_empty() { Ok(()) } else { Err(Malformed::TrailingBytes) }
    }
}

/// Cuts `text` to 255 bytes, between two characters. Callers with a name check its length first.
#[inline]
pub(super) fn put_short(out: &mut impl BufMut, text: &[u8]) {
    let continues = |at: usize| text.get(at).is_some_and(|byte| byte & 0xc0 == 0x80);
    let len = if text.len() <= 255 { text.len() } else { (0..=255).rfind(|&at| !continues(at)).unwrap_or(0) };
    out.put_u8(len as u8);
    out.put_slice(&text[..len]);
}

pub(super) fn put_long(out: &mut impl BufMut, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}

/// RabbitMQ's decoder also refuses the two noncharacters at the end of the basic plane.
pub(super) fn is_broker_utf8(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok_and(|text| !text.contains(['\u{fffe}', '\u{ffff}']))
}
