//! What a client's things are called at the broker. The plugin's table needs `grant = ["names"]`.
//!
//! These work only during a login, and hold for as long as the client stays.

pub use crate::bindings::base::amqplug::plugin::names::{Kind, Rule};
use crate::host;

impl Rule {
    /// Two names, or two patterns in which one `*` stands for the same text.
    pub fn new(kind: Kind, client: impl Into<String>, broker: impl Into<String>) -> Self {
        Self { kind, client: client.into(), broker: broker.into() }
    }
}

/// The first rule that matches counts.
pub fn map_names(rules: &[Rule]) {
    host::names::map_names(rules);
}

pub fn use_vhost(vhost: &str) {
    host::names::use_vhost(vhost);
}

/// Nobody else checks the client's own password then.
pub fn use_login(user: &str, password: impl AsRef<[u8]>) {
    host::names::use_login(user, password.as_ref());
}
