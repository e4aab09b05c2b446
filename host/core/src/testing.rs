//! What the unit tests share.

use std::cell::Cell;

thread_local! {
    /// Plants the bug that the simulator must be able to find: closing a channel that is already closing.
    pub static CLOSES_TWICE: Cell<bool> = const { Cell::new(false) };
}
