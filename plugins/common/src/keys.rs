//! Keys for the store.

use std::time::Duration;

use amqplug_sdk::{ClientId, store, views};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use sha2::{Digest, Sha256};

/// A key of one size for any parts, which no other parts can be chosen to give.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_le_bytes());
        hasher.update(part);
    }
    STANDARD_NO_PAD.encode(&hasher.finalize()[..24])
}

/// For a fact about a queue or an exchange in this client's vhost at the broker.
pub fn of_resource(fact: &str, client: ClientId, name: &str) -> String {
    let vhost = views::broker_vhost(client).unwrap_or_default();
    format!("{fact}:{}:{vhost}:{name}", vhost.len())
}

/// True once in each period, over all workers, and whenever the store is full.
pub fn is_news(key: &str, period: Duration) -> bool {
    store::compare_and_set(key, None, &[], Some(period)).unwrap_or(true)
}

#[cfg(test)]
mod tests {
    use amqplug_sdk::testing;

    use super::*;

    #[test]
    fn parts_do_not_run_together() {
        assert_ne!(digest(["ab", "c"]), digest(["a", "bc"]));
        assert_eq!(digest(["ab", "c"]), digest([b"ab".to_vec(), b"c".to_vec()]));
    }

    #[test]
    fn a_thing_is_news_once_in_its_period() {
        let asked = || is_news("it", Duration::from_secs(1));
        assert_eq!([asked(), asked()], [true, false]);
        testing::advance(Duration::from_secs(1));
        assert!(asked());
    }
}
