//! The imports that a plugin has only if its table says so.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::config::units::{Size, Span};
use crate::config::values::OneOrMany;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Grant {
    /// Call the broker under clients' logins
    Broker,
    /// Map clients' names, vhosts and logins
    Names,
    /// Read clients' passwords
    Passwords,
}

impl Grant {
    pub const ALL: [Self; 3] = [Self::Broker, Self::Names, Self::Passwords];

    /// Also that of its interface.
    pub fn name(self) -> &'static str {
        match self {
            Self::Broker => "broker",
            Self::Names => "names",
            Self::Passwords => "passwords",
        }
    }
}

/// A plugin's `http` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as { hosts = ["https://auth.example.com"] }"#)]
pub struct HttpTable {
    pub hosts: Option<OneOrMany<Origin>>,
    pub timeout: Option<Span>,
    pub max_size: Option<Size>,
    pub in_flight: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpGrant {
    pub hosts: Vec<Origin>,
    pub timeout: Duration,
    /// Of a request's body, and of a response's.
    pub max_size: u64,
    /// Over all workers.
    pub in_flight: u16,
}

impl Default for HttpGrant {
    fn default() -> Self {
        Self { hosts: Vec::new(), timeout: Duration::from_secs(5), max_size: 1 << 20, in_flight: 16 }
    }
}

impl HttpGrant {
    pub fn with(self, table: &HttpTable) -> Result<Self> {
        let grant = Self {
            hosts: table.hosts.clone().map_or(self.hosts, |hosts| hosts.0),
            timeout: table.timeout.map_or(self.timeout, |span| span.0),
            max_size: table.max_size.map_or(self.max_size, |size| size.0),
            in_flight: table.in_flight.unwrap_or(self.in_flight),
        };
        ensure!((1..=600_000).contains(&grant.timeout.as_millis()), "http.timeout must be between 1ms and 10m");
        ensure!(grant.max_size <= 64 << 20, "http.max_size can be 64MiB at most");
        ensure!((1..=256).contains(&grant.in_flight), "http.in_flight must be between 1 and 256");
        Ok(grant)
    }

    pub fn to_table(&self) -> HttpTable {
        let Self { hosts, timeout, max_size, in_flight } = self.clone();
        HttpTable {
            hosts: Some(OneOrMany(hosts)),
            timeout: Some(Span(timeout)),
            max_size: Some(Size(max_size)),
            in_flight: Some(in_flight),
        }
    }
}

/// A scheme, a host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Origin(String);

impl Origin {
    pub fn of(url: &Url) -> Self {
        Self(url.origin().ascii_serialization())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") }).ok();
        let is_bare = |url: &Url| url.as_str().trim_end_matches('/') == Self::of(url).0 && !text.contains('*');
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && is_bare(url));
        url.as_ref()
            .map(Self::of)
            .ok_or_else(|| "a host is written as https://NAME or http://NAME:PORT, with no path, login or *".into())
    }
}

impl TryFrom<String> for Origin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Says what to add, if the plugin `has` an import that is not granted.
pub fn check(has: impl Fn(&str) -> bool, grants: &[Grant], http: &HttpGrant) -> Result<()> {
    let needed: Vec<_> = Grant::ALL.into_iter().filter(|grant| has(grant.name()) || grants.contains(grant)).collect();
    let (mut missing, mut lines, mut flags): (Vec<_>, Vec<_>, Vec<_>) = Default::default();
    missing.extend(needed.iter().filter(|grant| !grants.contains(grant)).map(|grant| grant.name()));
    if !missing.is_empty() {
        let names: Vec<_> = needed.iter().map(|grant| grant.name()).collect();
        lines.push(format!("grant = {names:?}"));
        flags.push(format!("--grant {}", names.join(",")));
    }
    if has("http") && http.hosts.is_empty() {
        missing.push("http");
        lines.push(r#"http.hosts = ["https://HOST"]"#.into());
        flags.push("--http-host https://HOST".into());
    }
    if !missing.is_empty() {
        let (missing, lines, flags) = (missing.join(" and "), lines.join("` and `"), flags.join(" "));
        bail!(
            "it imports {missing}, which it has not been granted; add `{lines}` to its table, or load it with {flags}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_scheme_a_name_and_a_port() {
        for text in ["Auth.Test", "https://auth.test:443/", " auth.test:443"] {
            assert_eq!(text.parse(), Ok(Origin("https://auth.test".into())));
        }
        for text in ["", "ftp://a.test", "a.test/login", "me@a.test", "*.test", "a.test?b"] {
            assert!(text.parse::<Origin>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_refusal_gives_the_whole_line() {
        let error = check(|name| ["names", "http", "log"].contains(&name), &[Grant::Broker], &HttpGrant::default())
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("imports names and http") && error.contains(r#"grant = ["broker", "names"]"#),
            "{error}"
        );
    }
}
