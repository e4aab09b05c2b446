//! The fuzz targets, for the parsers and the core.

mod parsers;
mod sessions;

pub use parsers::{frames, tables};
pub use sessions::sessions;
