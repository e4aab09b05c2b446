//! Small values that flags, the environment and files all spell the same way.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::Serialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::units::deserialize_from_text;
use super::upstream::UpstreamUrl;
use crate::logging;

#[derive(Clone, Copy, Debug)]
pub struct Port(pub u16);

#[derive(Clone, Copy, Debug)]
pub struct Count(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Switch(pub bool);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percent(pub u8);

/// A name or an IP address, without brackets.
#[derive(Clone, Debug)]
pub struct Host(pub String);

/// A network, or one address.
#[derive(Clone, Copy, Debug)]
pub struct Network(pub IpNet);

/// A list, or its only item.
#[derive(Clone, Debug, Serialize)]
pub struct OneOrMany<T>(pub Vec<T>);

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| format!("{text:?} is not a port from 0 to 65535"))
    }
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().replace('_', "");
        digits.parse().map(Self).map_err(|_| format!("{text:?} is not a whole number of 0 or more"))
    }
}

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().trim_end_matches('%').trim_end().parse().ok().filter(|number| *number <= 100);
        number.map(Self).ok_or_else(|| format!("{text:?} is not a whole percentage from 0 to 100"))
    }
}

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match &*text.trim().to_lowercase() {
            "true" | "yes" | "on" | "1" => Ok(Self(true)),
            "false" | "no" | "off" | "0" => Ok(Self(false)),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let host = text.trim();
        let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        let without_zone = host.split('%').next().unwrap_or(host);
        if host.is_empty() || (host.contains(':') && without_zone.parse::<Ipv6Addr>().is_err()) {
            return Err(format!("{text:?} is not a host name or IP address; the port is a setting of its own"));
        }
        if !without_zone.chars().all(|c| c.is_alphanumeric() || ".-_:".contains(c)) {
            return Err(format!("{text:?} is not a host name or IP address"));
        }
        Ok(Self(host.into()))
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        network.map(Self).map_err(|_| format!("{text:?} is not an IP address or a network like 10.0.0.0/8"))
    }
}

deserialize_from_text! {
    Port: "a port",
    Count: "a whole number",
    Switch: "true or false",
    Percent: "a percentage",
    Host: "a host name or IP address",
    Network: "a network such as \"10.0.0.0/8\"",
    UpstreamUrl: "a URL such as \"amqp://localhost:5672\"",
    logging::Level: "a log level",
    logging::Format: "\"text\" or \"json\"",
}

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

// An untagged enum would lose the item's own error, and its line.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
            type Value = Vec<T>;

            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a list, or a single string or table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                Ok(vec![T::deserialize(StrDeserializer::<E>::new(text))?])
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
                Ok(vec![T::deserialize(MapAccessDeserializer::new(table))?])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        deserializer.deserialize_any(Items(PhantomData)).map(Self)
    }
}
