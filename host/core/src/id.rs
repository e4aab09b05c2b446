//! The names by which the parts of the core refer to each other.

use std::num::NonZeroU64;

/// The time since a moment that all workers agree on.
pub type Time = std::time::Duration;

/// Of a queue, an exchange or a consumer. AMQP does not promise that it is text.
pub type Name = Box<[u8]>;

slotmap::new_key_type! {
    pub struct ClientId;
    pub struct LinkId;
    pub struct ChannelId;
    pub struct LaneId;
    pub struct PoolId;
}

/// Rises on each worker and is never used again, so an old one finds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerId(NonZeroU64);

impl ConsumerId {
    /// The one that follows the consumer with this number.
    pub fn after(number: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(number))
    }

    pub fn number(self) -> u64 {
        self.0.get()
    }
}

/// One socket. Calls that name one which has been closed do nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Endpoint {
    Client(ClientId),
    Link(LinkId),
}

/// Something that may be able to take its next step. Running it needlessly is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Task {
    Client(ClientId),
    Channel(ChannelId),
    Lane(LaneId),
    Link(LinkId),
    Pool(PoolId),
    Housekeeping,
    /// Serves the sockets that wait for memory.
    Rationing,
    Shedding,
}
