//! Shows a plugin the publishes of a batch one at a time.

use crate::bindings::base::amqplug::plugin::batch_verdicts;
use crate::{Change, ClientId, Field, Message, MessageVerdict, Messages, Value};

/// Returns the first verdict that the host does not take along the way.
pub fn judge(
    plugin: &mut impl Messages,
    client: ClientId,
    channel: u16,
    routes: &str,
    counts: &[u8],
    sizes: &[u32],
) -> MessageVerdict {
    let (mut names, mut sizes, mut last_edit) = (routes.split('\0'), sizes.iter(), None);
    for &count in counts {
        let route = (names.next().unwrap_or_default(), names.next().unwrap_or_default());
        for &size in sizes.by_ref().take(count.into()) {
            let (exchange, routing_key, size) = (route.0.into(), route.1.into(), size.into());
            let message = Message { client, channel, exchange, routing_key, size, metadata: None, body: None };
            match plugin.on_publish(message) {
                MessageVerdict::Forward if batch_verdicts::forward() => last_edit = None,
                MessageVerdict::Change(change) if offer(&change, last_edit.as_ref()) => {
                    last_edit = Some((change.set_headers, change.remove_headers));
                }
                verdict => return verdict,
            }
        }
    }
    unreachable!("the host does not take the last verdict of a batch")
}

/// Says whether the host takes it.
fn offer(change: &Change, last_edit: Option<&(Vec<Field>, Vec<String>)>) -> bool {
    let Change { exchange: None, routing_key: None, properties: None, body: None, set_headers, remove_headers } =
        change
    else {
        return false;
    };
    // 0.0 and -0.0 are equal and not the same.
    let is_exact = set_headers.iter().all(|field| !matches!(field.value, Value::Real(_)));
    match last_edit {
        Some((set, remove)) if is_exact && set == set_headers && remove == remove_headers => batch_verdicts::repeat(),
        _ => batch_verdicts::edit_headers(set_headers, remove_headers),
    }
}
