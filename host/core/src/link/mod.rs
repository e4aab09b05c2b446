//! The proxy's connections to brokers, and the lanes (broker-side channels) on them.

mod connection;
mod delayed;
mod lane;
mod lane_table;
mod links;
mod pending;

pub use connection::{Link, LinkState, Role, Timeout};
pub use delayed::DelayedFrame;
pub use lane::{Lane, Owner};
pub use links::{Closed, Links};
pub use pending::{Pending, Requester};
