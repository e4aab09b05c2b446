//! Test cases for a plugin: events from a file, played through a real chain with no broker.

mod compare;
mod format;
mod outcome;
mod stage;
mod wire;

pub use format::Cases;
pub use stage::Stage;
