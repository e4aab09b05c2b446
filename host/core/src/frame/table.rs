//! Field tables. Clients disagree on field types, so tables are checked and never re-encoded.

use bytes::BufMut;

use super::wire::{Malformed, Reader, put_long, put_short};

/// A table's entries, without the length before them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Table<'a>(pub &'a [u8]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Void,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal(u8, u32),
    Timestamp(u64),
    /// A long string, which need not be UTF-8.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Table(Table<'a>),
    /// The encoded values, one after another.
    Array(&'a [u8]),
}

impl<'a> Value<'a> {
    /// Reads one whole value that starts with its type octet. What it nests is not checked.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        let value = Self::read(&mut reader)?;
        reader.finish().map(|()| value)
    }

    #[inline]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let finite = |number: f64| if number.is_finite() { Ok(Self::Float(number)) } else { Err(Malformed::NotFinite) };
        Ok(match reader.u8()? {
            b'S' => Self::Text(reader.long()?),
            b'V' => Self::Void,
            b't' => Self::Bool(reader.u8()? != 0),
            b'b' => Self::Int(i8::from_be_bytes(reader.array()?).into()),
            b'B' => Self::Int(reader.u8()?.into()),
            b's' => Self::Int(i16::from_be_bytes(reader.array()?).into()),
            b'u' => Self::Int(reader.u16()?.into()),
            b'I' => Self::Int(i32::from_be_bytes(reader.array()?).into()),
            b'i' => Self::Int(reader.u32()?.into()),
            b'l' | b'L' => Self::Int(i64::from_be_bytes(reader.array()?)),
            b'f' => finite(f32::from_be_bytes(reader.array()?).into())?,
            b'd' => finite(f64::from_be_bytes(reader.array()?))?,
            b'D' => Self::Decimal(reader.u8()?, reader.u32()?),
            b'T' => Self::Timestamp(reader.u64()?),
            b'x' => Self::Bytes(reader.long()?),
            b'F' => Self::Table(Table(reader.long()?)),
            b'A' => Self::Array(reader.long()?),
            other => return Err(Malformed::FieldType(other)),
        })
    }

    /// Writes the type octet and the value.
    pub fn encode(&self, out: &mut impl BufMut) {
        let mut tagged = |tag: u8, bytes: &[u8], sized: bool| {
            out.put_u8(tag);
            if sized { put_long(out, bytes) } else { out.put_slice(bytes) }
        };
        match *self {
            Self::Void => tagged(b'V', &[], false),
            Self::Bool(flag) => tagged(b't', &[flag.into()], false),
            Self::Int(number) => tagged(b'l', &number.to_be_bytes(), false),
            Self::Float(number) => tagged(b'd', &number.to_be_bytes(), false),
            Self::Decimal(scale, digits) => {
                let [a, b, c, d] = digits.to_be_bytes();
                tagged(b'D', &[scale, a, b, c, d], false);
            }
            Self::Timestamp(seconds) => tagged(b'T', &seconds.to_be_bytes(), false),
            Self::Text(bytes) => tagged(b'S', bytes, true),
            Self::Bytes(bytes) => tagged(b'x', bytes, true),
            Self::Table(Table(bytes)) => tagged(b'F', bytes, true),
            Self::Array(bytes) => tagged(b'A', bytes, true),
        }
    }

    /// An array's values, each also as on the wire.
    pub fn elements(array: &'a [u8]) -> impl Iterator<Item = (Self, &'a [u8])> {
        let mut reader = Reader(array);
        std::iter::from_fn(move || {
            let before = reader.0;
            let value = Self::read(&mut reader).ok()?;
            Some((value, &before[..before.len() - reader.0.len()]))
        })
    }

    /// At any depth, which `Table::check` must have bounded.
    pub fn holds_decimal(self) -> bool {
        match self {
            Self::Decimal(..) => true,
            Self::Table(table) => table.entries().any(|entry| entry.value.holds_decimal()),
            Self::Array(bytes) => Self::elements(bytes).any(|(value, _)| value.holds_decimal()),
            _ => false,
        }
    }

    fn check_nested(self, depth: u32) -> Result<(), Malformed> {
        match self {
            Self::Table(table) => table.check(depth),
            Self::Array(bytes) => {
                let (mut reader, depth) = (Reader(bytes), depth.checked_sub(1).ok_or(Malformed::TooDeep)?);
                while !reader.0.is_empty() {
                    Self::read(&mut reader)?.check_nested(depth)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// One entry of a table.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub value: Value<'a>,
    /// The value as on the wire, with its type octet.
    pub encoded: &'a [u8],
}

impl<'a> Table<'a> {
    /// Checks every entry. The table itself is the first of the `depth` levels allowed.
    pub fn check(self, depth: u32) -> Result<(), Malformed> {
        let (mut reader, depth) = (Reader(self.0), depth.checked_sub(1).ok_or(Malformed::TooDeep)?);
        while !reader.0.is_empty() {
            reader.short()?;
            Value::read(&mut reader)?.check_nested(depth)?;
        }
        Ok(())
    }

    /// Stops at the first malformed entry, of which a checked table has none.
    pub fn entries(self) -> impl Iterator<Item = Entry<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || {
            let name = reader.short().ok()?;
            let before = reader.0;
            let value = Value::read(&mut reader).ok()?;
            Some(Entry { name, value, encoded: &before[..before.len() - reader.0.len()] })
        })
    }

    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.entries().find(|entry| entry.name == name.as_bytes()).map(|entry| entry.value)
    }

    pub fn text(self, name: &str) -> Option<&'a [u8]> {
        match self.get(name)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct TableBuilder(Vec<u8>);

impl TableBuilder {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    /// Starts with the entries of `table` whose names pass `keep`, byte for byte.
    pub fn filtered(table: Table, keep: impl Fn(&[u8]) -> bool) -> Self {
        let mut builder = Self::default();
        for entry in table.entries().filter(|entry| keep(entry.name)) {
            builder.push_encoded(entry.name, entry.encoded);
        }
        builder
    }

    pub fn with(mut self, name: impl AsRef<[u8]>, value: Value) -> Self {
        put_short(&mut self.0, name.as_ref());
        value.encode(&mut self.0);
        self
    }

    pub fn push_encoded(&mut self, name: &[u8], encoded: &[u8]) {
        put_short(&mut self.0, name);
        self.0.extend_from_slice(encoded);
    }

    pub fn table(&self) -> Table<'_> {
        Table(&self.0)
    }
}
