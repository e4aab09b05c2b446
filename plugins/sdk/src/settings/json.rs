//! What serde_json reads the settings into. Its own `Value` would link a B-tree, and code to parse and
//! print floats, into every plugin, and the proxy would have to compile them.

use std::fmt;

use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// serde_json's own limit, which it does not apply to raw values.
const MAX_DEPTH: u8 = 128;

pub enum Json<'a> {
    Null,
    Bool(bool),
    /// Stays text until a type asks for it.
    Number(&'a str),
    Text(String),
    List(Vec<Self>),
    /// Sorted by key.
    Table(Vec<(String, Self)>),
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        Self::read(serde_json::from_str(text).ok()?, 0)
    }

    fn read(raw: &'a RawValue, depth: u8) -> Option<Self> {
        if let [b'-' | b'0'..=b'9', ..] = raw.get().as_bytes() {
            return Some(Self::Number(raw.get()));
        }
        (depth < MAX_DEPTH).then(|| raw.deserialize_any(Level(depth + 1)).ok()?)?
    }
}

/// Visits one value, whose children are at this depth.
struct Level(u8);

// Every type is visited without an error, since serde's would link float formatting.
impl<'a> Visitor<'a> for Level {
    type Value = Option<Json<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Ok(Some(Json::Null))
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<Self::Value, E> {
        Ok(Some(Json::Bool(flag)))
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Some(Json::Text(text.into())))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(raw) = list.next_element()? {
            let Some(item) = Json::read(raw, self.0) else { return Ok(None) };
            items.push(item);
        }
        Ok(Some(Json::List(items)))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut table: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::<(String, _)>::new();
        while let Some((key, raw)) = table.next_entry::<String, _>()? {
            let Some(value) = Json::read(raw, self.0) else { return Ok(None) };
            match entries.binary_search_by(|(other, _)| other.cmp(&key)) {
                Ok(place) => entries[place].1 = value,
                Err(place) => entries.insert(place, (key, value)),
            }
        }
        Ok(Some(Json::Table(entries)))
    }
}
