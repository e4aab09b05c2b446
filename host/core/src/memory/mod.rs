//! Keeps all workers within `limits.buffer_total`. `docs/memory.md` explains the levels.

mod budget;
mod levels;
mod lines;
mod shedding;
mod totals;

pub use budget::Budget;
pub use levels::{Growth, Line, Need, Pressure, Use};
pub use lines::Lines;
pub use shedding::{Holder, Patience, REVIEW_EVERY, Stall, Stalls, Survey, choose_hoarders, choose_stalled};
pub use totals::Totals;
