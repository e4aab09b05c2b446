//! What became of the messages that a plugin marked. See [`Outcomes`](crate::Outcomes).

pub use crate::bindings::outcomes::exports::amqplug::plugin::outcomes::{Outcome, Report, Settlement};
pub use crate::calls::Disposition;
