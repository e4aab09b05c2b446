//! The cryptography behind TLS and random keys.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc-rs adds a large C build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
