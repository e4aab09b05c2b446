//! The values of field tables: headers, arguments and client properties.

use crate::{Client, Field, Value};

impl Field {
    pub fn new(name: impl Into<String>, value: impl Into<Value>) -> Self {
        Self { name: name.into(), value: value.into() }
    }

    /// The value of the first field of this name.
    pub fn find<'a>(fields: &'a [Field], name: &str) -> Option<&'a Value> {
        fields.iter().find(|field| field.name == name).map(|field| &field.value)
    }
}

impl Client {
    /// A client property, such as `product` or `connection_name`.
    pub fn property(&self, name: &str) -> Option<&Value> {
        Field::find(&self.properties, name)
    }
}

impl Value {
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_i64(&self) -> Option<i64> {
        if let Self::Integer(number) = self { Some(*number) } else { None }
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Boolean(flag) = self { Some(*flag) } else { None }
    }

    /// The items of an array, such as the `CC` header. `None` for anything else.
    pub fn to_array(&self) -> Option<Vec<Value>> {
        let mut wire = self.contents(b'A')?;
        let mut items = Vec::new();
        while !wire.0.is_empty() {
            items.push(wire.value()?);
        }
        Some(items)
    }

    /// The fields of a nested table. `None` for anything else.
    pub fn to_table(&self) -> Option<Vec<Field>> {
        let mut wire = self.contents(b'F')?;
        let mut fields = Vec::new();
        while !wire.0.is_empty() {
            let [length] = wire.fixed()?;
            let name = String::from_utf8_lossy(wire.take(length.into())?).into_owned();
            fields.push(Field { name, value: wire.value()? });
        }
        Some(fields)
    }

    /// A nested table. Names are cut to 255 bytes.
    pub fn table(fields: &[Field]) -> Self {
        let mut contents = Vec::new();
        for Field { name, value } in fields {
            let name = &name.as_bytes()[..name.len().min(255)];
            contents.push(name.len() as u8);
            contents.extend(name);
            contents.extend(value.to_wire());
        }
        Self::Raw(sized(b'F', &contents))
    }

    pub fn array(items: &[Value]) -> Self {
        Self::Raw(sized(b'A', &items.iter().flat_map(Self::to_wire).collect::<Vec<_>>()))
    }

    fn to_wire(&self) -> Vec<u8> {
        match self {
            Self::Void => vec![b'V'],
            Self::Boolean(flag) => vec![b't', u8::from(*flag)],
            Self::Integer(number) => [&b"l"[..], &number.to_be_bytes()].concat(),
            Self::Real(number) => [&b"d"[..], &number.to_be_bytes()].concat(),
            Self::Timestamp(seconds) => [&b"T"[..], &seconds.to_be_bytes()].concat(),
            Self::Text(text) => sized(b'S', text.as_bytes()),
            Self::Bytes(bytes) => sized(b'x', bytes),
            Self::Raw(raw) => raw.clone(),
        }
    }

    fn contents(&self, kind: u8) -> Option<Wire<'_>> {
        let Self::Raw(raw) = self else { return None };
        Wire(raw.strip_prefix(&[kind])?).sized().map(Wire)
    }
}

fn sized(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// What is left to read of an encoded table or array.
struct Wire<'a>(&'a [u8]);

impl<'a> Wire<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        let (head, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        Some(head)
    }

    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(self.fixed()?);
        self.take(length as usize)
    }

    fn value(&mut self) -> Option<Value> {
        let start = self.0;
        let [kind] = self.fixed()?;
        Some(match kind {
            b'V' => Value::Void,
            b't' => Value::Boolean(self.fixed()? != [0]),
            b'b' => Value::Integer(i8::from_be_bytes(self.fixed()?).into()),
            b'B' => Value::Integer(u8::from_be_bytes(self.fixed()?).into()),
            b's' => Value::Integer(i16::from_be_bytes(self.fixed()?).into()),
            b'u' => Value::Integer(u16::from_be_bytes(self.fixed()?).into()),
            b'I' => Value::Integer(i32::from_be_bytes(self.fixed()?).into()),
            b'i' => Value::Integer(u32::from_be_bytes(self.fixed()?).into()),
            b'l' | b'L' => Value::Integer(i64::from_be_bytes(self.fixed()?)),
            b'f' => Value::Real(f32::from_be_bytes(self.fixed()?).into()),
            b'd' => Value::Real(f64::from_be_bytes(self.fixed()?)),
            b'T' => Value::Timestamp(u64::from_be_bytes(self.fixed()?)),
            b'x' => Value::Bytes(self.sized()?.to_vec()),
            b'S' => String::from_utf8(self.sized()?.to_vec())
                .map_or_else(|error| Value::Bytes(error.into_bytes()), Value::Text),
            b'D' | b'A' | b'F' => {
                if kind == b'D' {
                    self.take(5)?
                } else {
                    self.sized()?
                };
                Value::Raw(start[..start.len() - self.0.len()].to_vec())
            }
            _ => return None,
        })
    }
}

macro_rules! value_from {
    ($($source:ty => $case:ident),+) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$case(value.into())
            }
        }
    )+};
}

value_from!(bool => Boolean, i32 => Integer, i64 => Integer, f64 => Real, &str => Text, String => Text, Vec<u8> => Bytes);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_values_decode_one_level_at_a_time() {
        let table = Value::Raw(b"F\0\0\0\x15\x01nb\xff\x01aA\0\0\0\x0aS\0\0\0\x02hit\x01V".to_vec());
        let fields = table.to_table().unwrap();
        assert_eq!(Field::find(&fields, "n"), Some(&Value::Integer(-1)));
        assert_eq!(fields[1].value.to_array().unwrap(), ["hi".into(), true.into(), Value::Void]);
        assert_eq!(table.to_array(), None);
    }

    #[test]
    fn what_is_nested_comes_back_as_it_was() {
        let items =
            [Value::Void, true.into(), (-7).into(), 0.5.into(), Value::Timestamp(9), "é".into(), vec![255].into()];
        let fields = [Field::new("items", Value::array(&items)), Field::new("", Value::table(&[]))];
        assert_eq!(Value::table(&fields).to_table().unwrap(), fields);
        assert_eq!(fields[0].value.to_array().unwrap(), items);
    }

    #[test]
    fn a_truncated_array_is_none() {
        assert_eq!(Value::Raw(b"A\0\0\0\x06S\0\0\0\x09x".to_vec()).to_array(), None);
        assert_eq!(Value::Raw(b"A\xff\xff\xff\xff".to_vec()).to_array(), None);
    }
}
