//! Content headers and bodies.

use bytes::{BufMut, BytesMut};

use super::framing::{Frame, PREFIX_LEN, Parsed};
use super::table::Table;
use super::wire::{Malformed, Reader, put_long, put_short};

const BASIC_CLASS_AND_NO_WEIGHT: [u8; 4] = [0, 60, 0, 0];
const USUAL_PROPERTIES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    pub body_size: u64,
    /// The property flags and list, not yet checked.
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    /// Class, weight and body size.
    pub const FIXED_LEN: usize = 12;

    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        if reader.array()? != BASIC_CLASS_AND_NO_WEIGHT {
            return Err(Malformed::ContentClass);
        }
        Ok(Self { body_size: reader.u64()?, properties: reader.0 })
    }

    #[inline]
    pub fn encode(&self, out: &mut impl BufMut) {
        out.put_slice(&BASIC_CLASS_AND_NO_WEIGHT);
        out.put_u64(self.body_size);
        out.put_slice(self.properties);
    }
}

macro_rules! properties {
    ($($bit:literal $name:ident: $kind:ty = $read:expr, $write:expr;)*) => {
        /// The properties of the basic class. Encoding what was parsed gives the same bytes.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $(pub $name: Option<$kind>,)*
        }

        impl<'a> Properties<'a> {
            /// Leaves the headers table unchecked.
            #[inline(always)]
            pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
                let mut reader = Reader(bytes);
                let flags = reader.u16()?;
                let properties = Self {
                    $($name: if flags & 1 << $bit != 0 { Some($read(&mut reader)?) } else { None },)*
                };
                reader.finish().map(|()| properties)
            }

            pub fn to_vec(self) -> Vec<u8> {
                let mut out = Vec::with_capacity(USUAL_PROPERTIES);
                out.put_u16(0 $(| u16::from(self.$name.is_some()) << $bit)*);
                $(if let Some(value) = self.$name {
                    $write(&mut out, value);
                })*
                out
            }
        }
    };
}

properties! {
    15 content_type: &'a [u8] = Reader::short, put_short;
    14 content_encoding: &'a [u8] = Reader::short, put_short;
    13 headers: Table<'a> = read_table, put_table;
    12 delivery_mode: u8 = Reader::u8, BufMut::put_u8;
    11 priority: u8 = Reader::u8, BufMut::put_u8;
    10 correlation_id: &'a [u8] = Reader::short, put_short;
    9 reply_to: &'a [u8] = Reader::short, put_short;
    8 expiration: &'a [u8] = Reader::short, put_short;
    7 message_id: &'a [u8] = Reader::short, put_short;
    6 timestamp: u64 = Reader::u64, BufMut::put_u64;
    5 kind: &'a [u8] = Reader::short, put_short;
    4 user_id: &'a [u8] = Reader::short, put_short;
    3 app_id: &'a [u8] = Reader::short, put_short;
    2 cluster_id: &'a [u8] = Reader::short, put_short;
}

#[inline(always)]
fn read_table<'a>(reader: &mut Reader<'a>) -> Result<Table<'a>, Malformed> {
    reader.long().map(Table)
}

fn put_table(out: &mut Vec<u8>, table: Table) {
    put_long(out, table.0);
}

impl<'a> Properties<'a> {
    pub(crate) const HEADERS_FLAG: u16 = 1 << 13;

    /// The bytes before the place of the headers, the headers, and the bytes after.
    #[inline]
    pub(crate) fn around_headers(bytes: &'a [u8]) -> Option<(&'a [u8], Option<Table<'a>>, &'a [u8])> {
        let mut reader = Reader(bytes);
        let flags = reader.u16().ok()?;
        // The content type and encoding.
        for _ in 0..(flags >> 14).count_ones() {
            reader.short().ok()?;
        }
        let before = &bytes[..bytes.len() - reader.0.len()];
        let headers = if flags & Self::HEADERS_FLAG == 0 { None } else { Some(read_table(&mut reader).ok()?) };
        Some((before, headers, reader.0))
    }

    /// None, without parsing, for a message that has no `reply_to`.
    #[inline(always)]
    pub fn of_request(bytes: &'a [u8]) -> Option<Self> {
        if u16::from_be_bytes(*bytes.first_chunk()?) & 1 << 9 == 0 { None } else { Self::parse(bytes).ok() }
    }

    /// Checks the properties and their headers table, which it returns.
    #[inline(always)]
    pub fn check(bytes: &'a [u8], depth: u32) -> Result<Option<Table<'a>>, Malformed> {
        let headers = Self::parse(bytes)?.headers;
        headers.map_or(Ok(()), |table| table.check(depth))?;
        Ok(headers)
    }
}

/// A whole body, left where it already lies.
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    Plain(&'a [u8]),
    /// Checked body frames, back to back.
    Framed(&'a [u8]),
    /// Buffers that each start with room for a frame prefix.
    Chunked(&'a [BytesMut]),
}

impl<'a> Body<'a> {
    /// The body's bytes, piece by piece.
    #[inline]
    pub fn pieces(mut self) -> impl Iterator<Item = &'a [u8]> {
        std::iter::from_fn(move || match &mut self {
            Self::Plain(bytes) => (!bytes.is_empty()).then(|| std::mem::take(bytes)),
            Self::Framed(bytes) => match Frame::parse(bytes, u32::MAX) {
                Ok(Parsed::Frame(frame, rest)) => {
                    *bytes = rest;
                    Some(frame.payload)
                }
                _ => None,
            },
            Self::Chunked(chunks) => chunks.split_off_first()?.get(PREFIX_LEN..),
        })
    }

    pub fn to_vec(self) -> Vec<u8> {
        self.pieces().collect::<Vec<_>>().concat()
    }
}
