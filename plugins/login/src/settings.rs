//! The settings.

use std::collections::BTreeMap;

use amqplug_sdk::settings::{Patterns, Span};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default)]
pub struct Settings {
    pub passwords: Option<String>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub rules: Vec<Rule>,
    pub cache: Span,
    pub timeout: Span,
}

impl Default for Settings {
    fn default() -> Self {
        let (passwords, url, headers, rules) = Default::default();
        Self { passwords, url, headers, rules, cache: Span::from_millis(60_000), timeout: Span::from_millis(5000) }
    }
}

#[derive(Deserialize)]
pub struct Rule {
    #[serde(default)]
    pub user: Patterns,
    #[serde(default)]
    pub vhost: Patterns,
    pub broker_user: String,
    pub broker_password: String,
    pub broker_vhost: Option<String>,
}

/// What AMQP's handshake can carry.
pub fn is_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.contains('\0')
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        if !(1..=60_000).contains(&self.timeout.millis()) {
            return Err("timeout: must be from 1ms to 1m".into());
        }
        if self.passwords.is_some() && self.rules.is_empty() {
            return Err(
                "rules: a file of passwords needs at least one, with a broker_user and a broker_password".into()
            );
        }
        if self.url.is_none() && !self.headers.is_empty() {
            return Err("headers: they are only for a url".into());
        }
        let is_valid = |rule: &Rule| is_name(&rule.broker_user) && rule.broker_vhost.as_deref().is_none_or(is_name);
        match self.rules.iter().position(|rule| !is_valid(rule)) {
            Some(index) => Err(format!("rules[{index}]: broker_user and broker_vhost must have 1 to 255 bytes")),
            None => Ok(()),
        }
    }
}
