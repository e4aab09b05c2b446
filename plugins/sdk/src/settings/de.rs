//! Feeds a JSON value to serde, and keeps the path of whatever goes wrong.

use std::fmt::{self, Display};
use std::slice::Iter;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, Expected, MapAccess, SeqAccess, Unexpected, Visitor};
use serde_json::{Value, map};

// The SDK's own types ask for these by name, as `deserialize_any` links code for every type of value.
/// A string or a number, visited as a string.
pub const SCALAR: &str = "$amqplug::Scalar";
/// A list or its only item, visited as a list.
pub const ONE_OR_MANY: &str = "$amqplug::OneOrMany";

#[derive(Debug)]
pub struct Error(Box<Problem>);

#[derive(Debug)]
struct Problem {
    path: String,
    text: String,
}

impl Error {
    fn new(text: fmt::Arguments) -> Self {
        Self(Box::new(Problem { path: String::new(), text: fmt::format(text) }))
    }

    fn inside(mut self, step: &dyn Display) -> Self {
        let path = &self.0.path;
        let dot = if matches!(path.as_bytes(), [] | [b'[', ..]) { "" } else { "." };
        self.0.path = format!("{step}{dot}{path}");
        self
    }

    fn unknown(what: &str, name: &str, known: &[&str]) -> Self {
        let mut error = Self::new(format_args!("unknown {what} `{name}`; expected"));
        for (index, name) in known.iter().enumerate() {
            error.0.text += if index == 0 { " one of: " } else { ", " };
            error.0.text += name;
        }
        if known.is_empty() {
            error.0.text += " none";
        }
        error
    }

    pub fn into_text(self) -> String {
        format!("{self}")
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Problem { path, text } = &*self.0;
        write!(f, "{path}{}{text}", if path.is_empty() { "" } else { ": " })
    }
}

impl std::error::Error for Error {}

// The defaults print `Unexpected`, which links float formatting.
impl de::Error for Error {
    fn custom<T: Display>(text: T) -> Self {
        Self::new(format_args!("{text}"))
    }

    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        Self::new(format_args!("expected {expected}"))
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        match found {
            Unexpected::Str(text) => Self::new(format_args!("expected {expected}, found `{text}`")),
            _ => Self::new(format_args!("out of range; expected {expected}")),
        }
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("value", name, known)
    }

    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("setting", name, known)
    }

    fn missing_field(name: &'static str) -> Self {
        Self::new(format_args!("the setting `{name}` is missing"))
    }
}

fn expected(what: &str) -> Error {
    Error::new(format_args!("expected {what}"))
}

/// Unlike `Value`'s own deserializer, it refuses unknown keys and takes a lone item for a list.
#[derive(Clone, Copy)]
pub struct Setting<'a>(pub &'a Value);

impl<'a> Setting<'a> {
    fn entries(self) -> Result<Entries<'a>, Error> {
        let table = self.0.as_object().ok_or_else(|| expected("a table"))?;
        Ok(Entries { rest: table.iter(), current: None })
    }

    /// The entries of a table that has no keys but these.
    fn fields(self, known: &[&str]) -> Result<Entries<'a>, Error> {
        match self.entries()?.rest.find(|(key, _)| !known.contains(&key.as_str())) {
            Some((key, _)) => Err(Error::unknown("setting", key, known)),
            None => self.entries(),
        }
    }
}

macro_rules! forward {
    ($target:ident: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for Setting<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::Number(number) if number.is_u64() => self.deserialize_u64(visitor),
            Value::Number(number) if number.is_i64() => self.deserialize_i64(visitor),
            Value::Number(_) => self.deserialize_f64(visitor),
            Value::String(text) => visitor.visit_str(text),
            Value::Array(_) => self.deserialize_seq(visitor),
            Value::Object(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.0.as_bool().ok_or_else(|| expected("true or false"))?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(self.0.as_u64().ok_or_else(|| expected("a whole number that is not negative"))?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.0.as_i64().ok_or_else(|| expected("a whole number"))?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_f64(self.0.as_f64().ok_or_else(|| expected("a number"))?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.0.as_str().ok_or_else(|| expected("a string"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.0.is_null() {
            self.fields(&[])?;
        }
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    #[inline(always)] // so that the test of `name` folds away
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Error> {
        match (name, self.0) {
            (SCALAR, Value::String(text)) => visitor.visit_str(text),
            (SCALAR, Value::Number(number)) => visitor.visit_str(&number.to_string()),
            (SCALAR, _) => Err(de::Error::invalid_type(Unexpected::Unit, &visitor)),
            (ONE_OR_MANY, _) => self.deserialize_seq(visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.0.as_array().map_or(std::slice::from_ref(self.0), Vec::as_slice);
        visitor.visit_seq(Items(items.iter().enumerate()))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) if items.len() == length => self.deserialize_seq(visitor),
            _ => Err(Error::new(format_args!("expected a list of {length}"))),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.entries()?)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, known: &[&str], visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.fields(known)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, known: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::String(name) => visitor.visit_enum(StrDeserializer::new(name)),
            Value::Object(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(self.fields(known)?))
            }
            _ => Err(expected("a string")),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward!(deserialize_u64: deserialize_u8 deserialize_u16 deserialize_u32);
    forward!(deserialize_i64: deserialize_i8 deserialize_i16 deserialize_i32);
    forward!(deserialize_f64: deserialize_f32);
    forward!(deserialize_str: deserialize_char deserialize_string deserialize_identifier);
    forward!(deserialize_any: deserialize_bytes deserialize_byte_buf);
}

struct Items<'a>(std::iter::Enumerate<Iter<'a, Value>>);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Setting(item)).map(Some).map_err(|error| error.inside(&format_args!("[{index}]")))
    }
}

struct Entries<'a> {
    rest: map::Iter<'a>,
    current: Option<(&'a String, &'a Value)>,
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        self.current = self.rest.next();
        self.current.map(|(key, _)| seed.deserialize(StrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, Error> {
        let (key, value) = self.current.ok_or_else(|| expected("a key"))?;
        seed.deserialize(Setting(value)).map_err(|error| error.inside(key))
    }
}
