//! Narrows a subscription to publishes. The proxy forwards the others without entering the plugin.

use crate::host;

/// Call it in `configure`, once for each of up to 64 routes. A plugin that adds none is shown every publish.
///
/// In both names `*` stands for any text, dots included. Keys in `CC` and `BCC` headers do not count.
pub fn add_route(exchange: &str, routing_key: &str) {
    host::subscription::add_route(exchange, routing_key);
}
