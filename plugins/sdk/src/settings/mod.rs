//! A plugin's `config` table, read through serde.
//!
//! An unknown key is an error, and every error names its key, as in `rules[1].size: expected ...`.
//! Enums are read from strings, or from tables with one key.
//!
//! The JSON reader is the SDK's own because the proxy compiles plugins at start-up: a general one,
//! with the float formatting that its errors need, would be most of a small plugin's code.

mod de;
mod json;
mod list;
mod pattern;
mod units;

pub use list::OneOrMany;
pub use pattern::{Pattern, Patterns};
pub use units::{Size, Span};

/// Reads settings as the proxy passes them.
pub fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let tree = json::parse(text).ok_or("the settings are not valid JSON")?;
    T::deserialize(&tree).map_err(de::Error::into_text)
}

#[cfg(test)]
mod tests;
