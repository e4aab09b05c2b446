//! What clients have asked to exist or to go, from which follows what a recovery must bring back.
//! Requests that overlap in time have no order, and so promise nothing.

use std::collections::BTreeMap;
use std::fmt;

use super::incidents::{Cause, Incidents, Period};
use super::wire::text;
use crate::Time;

/// A queue goes by its label, also where its name is a binding's key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Exchange(Vec<u8>),
    Queue(Vec<u8>),
    Binding { source: Vec<u8>, destination: Box<Item>, key: Vec<u8> },
}

impl Item {
    /// What a binding joins.
    pub fn ends(&self) -> Vec<Self> {
        match self {
            Self::Binding { source, destination, .. } => vec![Self::Exchange(source.clone()), (**destination).clone()],
            _ => Vec::new(),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exchange(name) => write!(f, "exchange {}", text(name)),
            Self::Queue(label) => write!(f, "queue {}", text(label)),
            Self::Binding { source, destination, key } => {
                write!(f, "binding '{}' from {} to {destination}", text(key), text(source))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Creates,
    /// A binding of it shows the proxy that it exists.
    Uses,
    Removes,
    /// The broker dropped it by itself, at a restart or with its last binding.
    Expires,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// None for what did not pass through the proxy.
    pub client: Option<usize>,
    pub effect: Effect,
    pub asked: Time,
    /// `Time::MAX` until the proxy answers.
    pub answered: Time,
}

#[derive(Default)]
pub struct Topology(BTreeMap<Item, Vec<Request>>);

impl Topology {
    pub fn record(&mut self, item: &Item, client: Option<usize>, effect: Effect, period: Period) {
        let (asked, answered) = period.into_inner();
        self.0.entry(item.clone()).or_default().push(Request { client, effect, asked, answered });
        for end in item.ends().into_iter().filter(|_| effect == Effect::Creates) {
            self.record(&end, client, Effect::Uses, asked..=answered);
        }
    }

    /// For the client's request of `asked`.
    pub fn answer(&mut self, item: &Item, client: usize, asked: Time, at: Time) {
        for item in item.ends().iter().chain([item]) {
            let requests = self.0.get_mut(item).into_iter().flatten();
            requests.filter(|it| it.client == Some(client) && it.asked == asked).for_each(|it| it.answered = at);
        }
    }

    pub fn requests(&self, item: &Item, effect: Effect) -> impl Iterator<Item = &Request> + use<'_> {
        self.0.get(item).into_iter().flatten().filter(move |request| request.effect == effect)
    }

    pub fn happened(&self, item: &Item, effect: Effect, period: Period) -> bool {
        self.requests(item, effect).any(|it| it.asked <= *period.end() && it.answered >= *period.start())
    }

    /// The granted requests for it that no removal, of it or of an end, may have followed.
    pub fn standing(&self, item: &Item) -> Vec<Request> {
        let parts = item.ends();
        let removals = parts.iter().chain([item]).flat_map(|part| self.requests(part, Effect::Removes));
        let last_removal = removals.map(|it| it.answered).max();
        self.requests(item, Effect::Creates)
            .filter(|it| it.answered < Time::MAX && Some(it.asked) > last_removal)
            .copied()
            .collect()
    }

    /// When the client last asked for it, if that still stands.
    pub fn promised_since(&self, item: &Item, client: usize) -> Option<Time> {
        self.standing(item).iter().filter(|it| it.client == Some(client)).map(|it| it.asked).max()
    }

    /// It was removed through the proxy after all who wanted it had been answered.
    pub fn is_removed(&self, item: &Item, incidents: &Incidents) -> bool {
        let wanted = || self.requests(item, Effect::Creates).chain(self.requests(item, Effect::Uses));
        let is_final = |removal: &Request| {
            // A replay that is under way does not look again at what others have removed.
            let is_replaying =
                |client| incidents.find(client, &[Cause::Held], removal.answered..=removal.answered, |_| true);
            removal.client.is_some()
                && removal.answered < Time::MAX
                && wanted().all(|it| {
                    it.answered <= removal.asked
                        && (it.client == removal.client || !it.client.is_some_and(is_replaying))
                })
        };
        // Only the journal of the client that deletes an end drops the binding for good.
        let is_own = |removal: &&Request| wanted().all(|it| it.client == removal.client);
        let ends = item.ends();
        let mut with_an_end = ends.iter().flat_map(|end| self.requests(end, Effect::Removes)).filter(is_own);
        wanted().next().is_some() && (self.requests(item, Effect::Removes).any(is_final) || with_an_end.any(is_final))
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.0.keys()
    }
}
