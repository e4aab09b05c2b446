//! Test cases for a plugin: events from a file, run through a real chain with no broker.

mod compare;
mod format;
pub(super) mod outcome;
mod results;
mod runner;
mod stage;
mod wire;

pub use compare::brief;
pub use format::Cases;
pub use runner::Runner;
pub use stage::Played;
pub(super) use stage::{Answer, Stage};
