//! A plugin's `config` table, read through serde.
//!
//! An unknown key is an error, and every error names its key, as in `rules[1].size: expected ...`.
//! Enums are read from strings, or from tables with one key.

mod de;
mod json;
mod list;
mod parse;
mod pattern;
mod units;

use std::any::TypeId;

use serde::de::{DeserializeOwned, Error};

use json::Json;
pub use list::OneOrMany;
pub use pattern::{Pattern, Patterns};
pub use units::{Size, Span};

/// Reads settings as the proxy passes them.
pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let tree = Json::parse(text).ok_or("the settings are not valid JSON")?;
    T::deserialize(&tree).map_err(de::Error::into_text)
}

/// Like [`from_json`], but links no parser for `()`: the proxy passes a table, so any key is a mistake.
pub(crate) fn from_proxy<T: DeserializeOwned + 'static>(text: &str) -> Result<T, String> {
    if TypeId::of::<T>() != TypeId::of::<()>() {
        return from_json(text);
    }
    match text.split('"').nth(1) {
        Some(key) => Err(de::Error::unknown_field(key, &[])),
        None => T::deserialize(&Json::Null),
    }
    .map_err(de::Error::into_text)
}

#[cfg(test)]
mod tests;
