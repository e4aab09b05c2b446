//! Features that a node can be set to refuse, by closing the connection. Each node has its own
//! setting, so that one accepted a declare says nothing of the next.

use crate::frame::{Method, flag};

pub fn are_used_by(method: Method) -> bool {
    let Method::QueueDeclare { flags, arguments, .. } = method else { return false };
    flags & (flag::DURABLE | flag::QUEUE_EXCLUSIVE) == 0 || arguments.get("x-queue-master-locator").is_some()
}
