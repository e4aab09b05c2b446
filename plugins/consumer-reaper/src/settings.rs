//! When a consumer counts as dead, and what is done about it.

use amqplug_sdk::Millis;
use amqplug_sdk::settings::{Pattern, Span};
use serde::Deserialize;

const DEFAULT_STALLED_AFTER: Millis = 30 * 60 * 1000;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Cancel,
    CloseConnection,
    Log,
}

#[derive(Deserialize)]
pub struct Settings {
    stalled_after: Option<Span>,
    action: Option<Action>,
    #[serde(default)]
    queues: Vec<QueueRule>,
}

#[derive(Deserialize)]
struct QueueRule {
    pattern: Pattern,
    stalled_after: Option<Span>,
    action: Option<Action>,
}

impl Settings {
    /// The first rule that matches decides; what it leaves out comes from the top level.
    pub fn for_queue(&self, queue: &str) -> (Millis, Option<Action>) {
        let rule = self.queues.iter().find(|rule| rule.pattern.matches(queue));
        (self.limit(rule.and_then(|rule| rule.stalled_after)), rule.and_then(|rule| rule.action).or(self.action))
    }

    pub fn shortest_limit(&self) -> Millis {
        self.queues.iter().map(|rule| self.limit(rule.stalled_after)).fold(self.limit(None), Millis::min)
    }

    fn limit(&self, own: Option<Span>) -> Millis {
        own.or(self.stalled_after).map_or(DEFAULT_STALLED_AFTER, Span::millis)
    }
}
