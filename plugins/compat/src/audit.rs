//! Says which client uses which feature.

use std::time::Duration;

use amqplug_sdk::{ClientId, Value, info, metrics, views};
use common::keys;

const LOG_EVERY: Duration = Duration::from_secs(60 * 60);
/// The host drops a series whose label is longer than 255 bytes.
const LONGEST_LABEL: usize = 60;

/// `example` is a queue's name or a routing key.
pub fn report(client: ClientId, feature: &str, example: &str) {
    let Some(client) = views::client(client) else { return };
    let property = |name| client.property(name).and_then(Value::as_str);
    // py-amqp has its own name for it.
    let version = property("version").or_else(|| property("product_version")).unwrap_or("unknown");
    let [user, vhost, product, version] =
        [&client.user, &client.vhost, property("product").unwrap_or("unknown"), version]
            .map(|text| text.chars().take(LONGEST_LABEL).collect::<String>());
    let labels =
        [("feature", feature), ("user", &user), ("vhost", &vhost), ("product", &product), ("version", &version)];
    metrics::count("uses_total", &labels, 1);
    if keys::is_news(&keys::digest(labels.map(|(_, value)| value)), LOG_EVERY) {
        let example = if example.is_empty() { String::new() } else { format!(", as for '{example}'") };
        info!(
            "user '{user}' on vhost '{vhost}' with {product} {version} from {} uses {feature}{example}",
            client.address
        );
    }
}
