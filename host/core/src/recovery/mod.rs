//! Holding a client through the loss of its link, and bringing back what it had.

mod impact;
mod replay;
pub mod retry;
mod stages;

pub use impact::Impact;
pub use replay::{Refusal, Replay, Step};
pub use stages::{Next, Recovery, Situation};
