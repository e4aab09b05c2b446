//! What the broker's errors mean, where only the text tells. An unknown text gets the safe answer.

use crate::frame::code;
use crate::policy::Reply;

/// Another connection has the queue, or its only consumer.
pub fn is_lock(reply: &Reply) -> bool {
    reply.code == code::RESOURCE_LOCKED || (reply.code == code::ACCESS_REFUSED && reply.text.contains("exclusive use"))
}

/// The queue exists, but its node is down or it has no leader.
pub fn is_unavailable(reply: &Reply) -> bool {
    reply.code == code::NOT_FOUND && !reply.text.contains("no queue") && !reply.text.contains("no exchange")
}

/// The same beyond doubt.
pub fn is_queue_away(reply: &Reply) -> bool {
    let texts = ["is down or inaccessible", "failed to perform operation on", "is stopped by supervisor"];
    reply.code == code::NOT_FOUND && texts.iter().any(|text| reply.text.contains(text))
}

/// 541 comes for a client's mistake, and also from a node that fails under an innocent channel.
pub fn may_be_node_failure(reply: &Reply) -> bool {
    reply.code == code::INTERNAL_ERROR
}

/// A quorum queue has no process or no leader. 3.10 does not say so, and names no method.
pub fn is_failed_quorum_consume(reply: &Reply) -> bool {
    reply.code == code::INTERNAL_ERROR && reply.text.contains("consuming from quorum")
}

/// A forced close that says nothing of the broker's health.
pub fn concerns_one_login(reply: &Reply) -> bool {
    ["credential expired", "' is deleted"].iter().any(|text| reply.text.contains(text))
}

/// The broker counts connections after it has accepted the password, and before it looks at access to the vhost.
pub fn is_connection_limit(reply: &Reply) -> bool {
    reply.code == code::NOT_ALLOWED && reply.text.contains("connection limit")
}

pub fn is_channel_limit(reply: &Reply) -> bool {
    reply.code == code::NOT_ALLOWED && reply.text.contains("channels opened")
}
