//! Test cases for a plugin: events from a file, run through a real chain with no broker.

mod compare;
mod format;
mod outcome;
mod runner;
mod wire;

pub use format::Cases;
pub use runner::Runner;
