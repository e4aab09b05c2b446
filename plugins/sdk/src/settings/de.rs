//! Feeds parsed JSON to serde, and keeps the path of whatever goes wrong.

use std::fmt::{self, Display};
use std::slice::Iter;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, Expected, MapAccess, SeqAccess, Unexpected, Visitor};

use super::json::Json;

// The SDK's own types ask for these by name instead of using `deserialize_any`, which links float parsing.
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

impl Json<'_> {
    fn entries(&self) -> Result<Entries<'_>, Error> {
        match self {
            Self::Table(entries) => Ok(Entries { rest: entries.iter(), current: None }),
            _ => Err(expected("a table")),
        }
    }

    /// The entries of a table that has no keys but these.
    fn fields(&self, known: &[&str]) -> Result<Entries<'_>, Error> {
        let entries = self.entries()?;
        match entries.rest.clone().find(|(key, _)| !known.contains(&key.as_str())) {
            Some((key, _)) => Err(Error::unknown("setting", key, known)),
            None => Ok(entries),
        }
    }

    fn number<T: std::str::FromStr>(&self) -> Option<T> {
        if let Self::Number(digits) = self { digits.parse().ok() } else { None }
    }
}

macro_rules! forward {
    ($target:ident: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$target(visitor)
        }
    )+};
}

/// Refuses unknown keys, and takes a lone item for a list.
impl<'de> Deserializer<'de> for &Json<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Json::Null => visitor.visit_unit(),
            Json::Bool(flag) => visitor.visit_bool(*flag),
            Json::Number(_) if self.number::<u64>().is_some() => self.deserialize_u64(visitor),
            Json::Number(_) if self.number::<i64>().is_some() => self.deserialize_i64(visitor),
            Json::Number(_) => self.deserialize_f64(visitor),
            Json::Text(text) => visitor.visit_str(text),
            Json::List(_) => self.deserialize_seq(visitor),
            Json::Table(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Json::Bool(flag) = self { visitor.visit_bool(*flag) } else { Err(expected("true or false")) }
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(self.number().ok_or_else(|| expected("a whole number that is not negative"))?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.number().ok_or_else(|| expected("a whole number"))?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_f64(self.number().filter(|number: &f64| number.is_finite()).ok_or_else(|| expected("a number"))?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Json::Text(text) = self { visitor.visit_str(text) } else { Err(expected("a string")) }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Json::Null = self { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !matches!(self, Json::Null) {
            self.fields(&[])?;
        }
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    #[inline(always)] // so that the test of `name` folds away
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Error> {
        match (name, self) {
            (SCALAR, Json::Number(text)) => visitor.visit_str(text),
            (SCALAR, Json::Text(text)) => visitor.visit_str(text),
            (SCALAR, _) => Err(de::Error::invalid_type(Unexpected::Unit, &visitor)),
            (ONE_OR_MANY, _) => self.deserialize_seq(visitor),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Items::new(if let Json::List(items) = self { items } else { std::slice::from_ref(self) }))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        match self {
            Json::List(items) if items.len() == length => self.deserialize_seq(visitor),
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
        match self {
            Json::Text(name) => visitor.visit_enum(StrDeserializer::new(name)),
            Json::Table(entries) if entries.len() == 1 => {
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

struct Items<'a>(std::iter::Enumerate<Iter<'a, Json<'a>>>);

impl<'a> Items<'a> {
    fn new(items: &'a [Json<'a>]) -> Self {
        Self(items.iter().enumerate())
    }
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(item).map(Some).map_err(|error| error.inside(&format_args!("[{index}]")))
    }
}

struct Entries<'a> {
    rest: Iter<'a, (String, Json<'a>)>,
    current: Option<&'a (String, Json<'a>)>,
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        self.current = self.rest.next();
        self.current.map(|(key, _)| seed.deserialize(StrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, Error> {
        let (key, value) = self.current.ok_or_else(|| expected("a key"))?;
        seed.deserialize(value).map_err(|error| error.inside(key))
    }
}
