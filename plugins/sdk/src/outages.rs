//! The events and verdicts of [`Outages`](crate::Outages).

pub use crate::bindings::outages::exports::amqplug::plugin::outages::{
    Gone, Holding, Item, Refusal, Setback, SetbackVerdict, Stake, Terms,
};
