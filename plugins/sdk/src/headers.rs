//! Single headers on request, for a plugin that subscribes with [`MessageParts::ROUTE`](crate::MessageParts::ROUTE).

use crate::{Value, host};

/// The first header of this name in the publish or delivery that is being judged. `None` during any other event.
pub fn get(name: &str) -> Option<Value> {
    host::headers::get(name)
}
