//! Requests to the proxy, carried out when the call returns and dropped if it faults. They reach
//! the calling worker's clients only, and one whose target has gone does nothing.

use crate::{ClientId, ConsumerRef, Reply, host};

/// More actions than this in one call are a fault.
pub const MAX_PER_CALL: usize = 1024;

/// Cancels a consumer, requeues what it holds and sends its client basic.cancel. If the channel is
/// transactional, or the client does not understand basic.cancel, the channel is closed with `reason` instead.
pub fn cancel_consumer(consumer: &ConsumerRef, reason: &Reply) {
    host::actions::cancel_consumer(consumer, reason);
}

/// Attaches a held consumer again if its queue exists now and a second later. Otherwise it stays held.
pub fn resubscribe_consumer(consumer: &ConsumerRef) {
    host::actions::resubscribe_consumer(consumer);
}

/// Sets the prefetch of the channel's later consumers. Asked for during a basic.consume event, it covers that consumer.
pub fn set_prefetch(client: ClientId, channel: u16, prefetch: u16) {
    host::actions::set_prefetch(client, channel, prefetch);
}

pub fn close_channel(client: ClientId, channel: u16, reason: &Reply) {
    host::actions::close_channel(client, channel, reason);
}

pub fn close_client(client: ClientId, reason: &Reply) {
    host::actions::close_client(client, reason);
}
