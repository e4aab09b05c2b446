//! Broker URLs. Only the scheme, host and port are kept: clients bring their own login and vhost.

use std::net::IpAddr;
use std::str::FromStr;

use url::{Host, Url};

const SCHEMES: [&str; 2] = ["amqp://", "amqps://"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamUrl {
    /// In lower case, and without brackets.
    pub host: String,
    pub port: u16,
    pub tls: bool,
}

impl UpstreamUrl {
    /// Reads one URL, or several with commas between them.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        let mut urls = Vec::new();
        let mut start = 0;
        // A password may hold a comma too.
        for (comma, _) in text.match_indices(',') {
            if SCHEMES.iter().any(|scheme| text[comma + 1..].trim_start().starts_with(scheme)) {
                urls.push(text[start..comma].parse()?);
                start = comma + 1;
            }
        }
        urls.push(text[start..].parse()?);
        Ok(urls)
    }

    pub fn name(&self) -> String {
        super::Address::Tcp { host: self.host.clone(), port: self.port }.to_string()
    }

    pub fn is_loopback(&self) -> bool {
        match self.host.parse::<IpAddr>().map(|address| address.to_canonical()) {
            // A connection to the unspecified address arrives over loopback.
            Ok(address) => address.is_loopback() || address.is_unspecified(),
            Err(_) => self.host.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        }
    }
}

impl FromStr for UpstreamUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let invalid = |why: &str| format!("invalid upstream URL {:?}: {why}", printable(text));
        let Some((_, rest)) = text.split_once("://") else {
            return Err(invalid("it must start with amqp:// or amqps://"));
        };
        if SCHEMES.iter().any(|scheme| rest.contains(scheme)) {
            return Err("an upstream holds several URLs; give them as a list, or as arguments of their own".into());
        }
        let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
        // Otherwise a part of the login could be taken for the host, and then logged.
        let is_plain_host = |host: &str| host.contains(':') || host == "localhost" || host.parse::<IpAddr>().is_ok();
        let ends_in_host = authority.rsplit_once('@').is_some_and(|(_, host)| is_plain_host(host));
        if rest[authority.len()..].contains('@') && authority.contains(':') && !ends_in_host {
            let problem = "a password or vhost has an unescaped /, ?, # or @; leave both out, as they are ignored";
            return Err(format!("invalid upstream URL: {problem}"));
        }
        let url = Url::parse(text).map_err(|error| invalid(&error.to_string()))?;
        let (tls, default_port) = match url.scheme() {
            "amqp" => (false, 5672),
            "amqps" => (true, 5671),
            _ => return Err(invalid("the scheme must be amqp or amqps")),
        };
        // Parsed again by the rules for web hosts, which know every spelling of an IPv4 address.
        let host = url.host_str().filter(|host| !host.is_empty()).ok_or_else(|| invalid("it has no host"))?;
        let host = match Host::parse(host).map_err(|error| invalid(&error.to_string()))? {
            Host::Domain(name) if name.contains(',') => return Err(invalid("give each broker a URL of its own")),
            Host::Domain(name) => name,
            Host::Ipv4(address) => address.to_string(),
            Host::Ipv6(address) => address.to_string(),
        };
        match url.port().unwrap_or(default_port) {
            0 => Err(invalid("its port is 0")),
            port => Ok(Self { host, port, tls }),
        }
    }
}

/// Without the login and the query, wherever a malformed URL may have them.
fn printable(text: &str) -> String {
    let scheme = text.find("://").map_or("", |at| &text[..at + 3]);
    let shown = match text.rsplit_once('@') {
        Some((_, rest)) if scheme.contains('@') => rest.to_owned(),
        Some((_, rest)) => format!("{scheme}{rest}"),
        None => text.to_owned(),
    };
    shown.split('?').next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::UpstreamUrl;

    #[test]
    fn only_scheme_host_and_port_count() {
        for (text, name, tls, loopback) in [
            ("amqp://localhost", "localhost:5672", false, true),
            ("AMQPS://user:p@ss,word@Rabbit.example:5671/v@host?heartbeat=5", "rabbit.example:5671", true, false),
            ("amqps://rabbit.example", "rabbit.example:5671", true, false),
            ("amqp://[::1]:5000/", "[::1]:5000", false, true),
            ("amqp://127.1", "127.0.0.1:5672", false, true),
            ("amqp://0.0.0.0", "0.0.0.0:5672", false, true),
            ("amqp://rabbit_1", "rabbit_1:5672", false, false),
        ] {
            let [url] = &UpstreamUrl::list(text).unwrap()[..] else { panic!("{text} is one URL") };
            assert_eq!((&*url.name(), url.tls, url.is_loopback()), (name, tls, loopback));
        }
        assert_eq!(UpstreamUrl::list("amqp://a, amqps://b,amqp://c").unwrap().len(), 3);
    }

    #[test]
    fn errors_keep_the_login_out() {
        for text in
            ["u:hunter2@h", "http://u:hunter2@h", "amqp://u:hunter2@h:x", "amqp://hunter2:1/x@h", "amqp://u:hunter2@"]
        {
            let error = text.parse::<UpstreamUrl>().unwrap_err();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
