//! The fuzz targets. The host's parsers and core are included by path, which leaves out wasmtime.

#[allow(dead_code, unused_imports)]
#[path = "../../../host/src/frame/mod.rs"]
mod frame;
mod parsers;
mod sessions;
#[allow(dead_code, unused_imports)]
#[path = "../../../host/src/state/mod.rs"]
mod state;

pub use parsers::{frames, tables};
pub use sessions::sessions;
