//! From a client's name for something to the broker's, and back.

use std::borrow::Cow;

/// Names that start with this are the broker's to give.
const RESERVED: &[u8] = b"amq.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    ToBroker,
    ToClient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Queue,
    Exchange,
    /// On any exchange but the default one, where it is a queue's name.
    RoutingKey,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Exchange => "exchange",
            Self::RoutingKey => "routing-key",
        }
    }

    pub fn of_key(exchange: &[u8]) -> Self {
        if matches!(exchange, b"" | b"amq.default") { Self::Queue } else { Self::RoutingKey }
    }
}

/// A name, or with a `suffix` all names with this start and that end.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern {
    prefix: String,
    suffix: Option<String>,
}

impl Pattern {
    fn parse(text: &str) -> Self {
        let (prefix, suffix) =
            text.split_once('*').map_or((text, None), |(prefix, suffix)| (prefix, Some(suffix.into())));
        Self { prefix: prefix.into(), suffix }
    }

    /// What the `*` stands for.
    fn middle<'a>(&self, name: &'a [u8]) -> Option<&'a [u8]> {
        let rest = name.strip_prefix(self.prefix.as_bytes())?;
        self.suffix.as_ref().map_or(rest.is_empty().then_some(rest), |suffix| rest.strip_suffix(suffix.as_bytes()))
    }

    fn around(&self, middle: &[u8]) -> Vec<u8> {
        [self.prefix.as_bytes(), middle, self.suffix.as_deref().unwrap_or_default().as_bytes()].concat()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    kind: Kind,
    client: Pattern,
    broker: Pattern,
}

impl Rule {
    pub fn new(kind: Kind, client: &str, broker: &str) -> Result<Self, &'static str> {
        if [client, broker].iter().any(|text| text.is_empty() || text.len() > 255) {
            return Err("each side must be 1 to 255 bytes long");
        }
        let stars = [client, broker].map(|text| text.matches('*').count());
        if stars != [0, 0] && stars != [1, 1] {
            return Err("both sides must have one *, or neither any");
        }
        Ok(Self { kind, client: Pattern::parse(client), broker: Pattern::parse(broker) })
    }

    /// As `new` was given them.
    pub fn parts(&self) -> (Kind, String, String) {
        let text = |it: &Pattern| {
            it.suffix.as_ref().map_or_else(|| it.prefix.clone(), |suffix| format!("{}*{suffix}", it.prefix))
        };
        (self.kind, text(&self.client), text(&self.broker))
    }

    fn to_broker(&self, name: &[u8]) -> Option<Vec<u8>> {
        let is_reserved =
            name.is_empty() || (name.starts_with(RESERVED) && !self.client.prefix.as_bytes().starts_with(RESERVED));
        let middle = self.client.middle(name).filter(|_| self.kind == Kind::RoutingKey || !is_reserved)?;
        Some(self.broker.around(middle))
    }
}

/// One plugin's rules. The first that matches counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameMap(pub Vec<Rule>);

impl NameMap {
    fn rules(&self, kind: Kind) -> impl Iterator<Item = &Rule> {
        self.0.iter().filter(move |rule| rule.kind == kind)
    }

    fn to_broker(&self, kind: Kind, name: &[u8]) -> Option<Vec<u8>> {
        self.rules(kind).find_map(|rule| rule.to_broker(name))
    }

    /// Only a name that leads back to this one.
    fn to_client(&self, kind: Kind, name: &[u8]) -> Option<Vec<u8>> {
        let candidates = self.rules(kind).filter_map(|rule| Some(rule.client.around(rule.broker.middle(name)?)));
        candidates.into_iter().find(|candidate| self.to_broker(kind, candidate).as_deref() == Some(name))
    }

    pub(super) fn weight(&self) -> usize {
        let texts = |pattern: &Pattern| pattern.prefix.len() + pattern.suffix.as_ref().map_or(0, String::len);
        self.0.iter().map(|rule| 2 * size_of::<Rule>() + texts(&rule.client) + texts(&rule.broker)).sum()
    }
}

/// Through all maps, of which the first is nearest to the client.
pub(super) fn translate<'a>(maps: &[NameMap], way: Way, kind: Kind, name: &'a [u8]) -> Cow<'a, [u8]> {
    let step = |name: Cow<'a, [u8]>, map: &NameMap| {
        if way == Way::ToBroker { map.to_broker(kind, &name) } else { map.to_client(kind, &name) }
            .map_or(name, Cow::Owned)
    };
    if way == Way::ToBroker { maps.iter().fold(name.into(), step) } else { maps.iter().rev().fold(name.into(), step) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(kind: Kind, rules: &[(&str, &str)]) -> NameMap {
        NameMap(rules.iter().map(|(client, broker)| Rule::new(kind, client, broker).unwrap()).collect())
    }

    #[test]
    fn maps_stack_and_lead_back() {
        let maps = [map(Kind::Queue, &[("jobs", "jobs-v2"), ("log.*", "*.log")]), map(Kind::Queue, &[("*", "a.*")])];
        for (client, broker) in
            [("jobs", "a.jobs-v2"), ("log.x", "a.x.log"), ("a.b", "a.a.b"), ("", ""), ("amq.gen-1", "amq.gen-1")]
        {
            assert_eq!(translate(&maps, Way::ToBroker, Kind::Queue, client.as_bytes()), broker.as_bytes());
            assert_eq!(translate(&maps, Way::ToClient, Kind::Queue, broker.as_bytes()), client.as_bytes());
        }
        for foreign in [&b"b.jobs"[..], b"a.", b"a.amq.gen-1"] {
            assert_eq!(translate(&maps, Way::ToClient, Kind::Queue, foreign), foreign);
        }
        assert_eq!(translate(&maps, Way::ToBroker, Kind::Exchange, b"jobs"), &b"jobs"[..]);
    }

    #[test]
    fn reserved_names_need_a_rule_of_their_own_and_keys_have_none() {
        let maps = [map(Kind::Exchange, &[("*", "a.*"), ("amq.*", "b.*")]), map(Kind::RoutingKey, &[("*", "a.*")])];
        assert_eq!(translate(&maps, Way::ToBroker, Kind::Exchange, b"amq.topic"), &b"b.topic"[..]);
        assert_eq!(translate(&maps, Way::ToBroker, Kind::RoutingKey, b""), &b"a."[..]);
    }

    #[test]
    fn a_rule_that_could_not_lead_back_is_refused() {
        assert!(
            [("*", "a"), ("a", "*"), ("**", "**"), ("a", "")].iter().all(|(one, other)| Rule::new(
                Kind::Queue,
                one,
                other
            )
            .is_err())
        );
    }
}
