//! When a consumer counts as dead, and what is done about it.

use amqplug_sdk::Millis;
use amqplug_sdk::settings::{Pattern, Span};
use amqplug_sdk::views::{self, ConsumerQuery, Holder};
use serde::Deserialize;

const DEFAULT_STALLED_AFTER: Millis = 30 * 60 * 1000;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Cancel,
    CloseChannel,
    CloseConnection,
    Log,
}

#[derive(Deserialize)]
pub struct Settings {
    stalled_after: Option<Span>,
    action: Option<Action>,
    #[serde(default)]
    queues: Vec<QueueRule>,
    /// As in the first release.
    #[serde(default)]
    pub legacy: bool,
}

#[derive(Deserialize)]
struct QueueRule {
    pattern: Pattern,
    stalled_after: Option<Span>,
    action: Option<Action>,
}

impl Settings {
    /// The first rule that matches decides; what it leaves out comes from the top level. A holder's own timeout
    /// replaces the top level's, and a rule can only lengthen it.
    pub fn for_holder(&self, holder: &Holder) -> (Millis, Option<Action>) {
        let rule = self.queues.iter().find(|rule| rule.pattern.matches(&holder.consumer.queue));
        let own = rule.and_then(|rule| rule.stalled_after).map(Span::millis).max(holder.timeout);
        // A queue that expires takes its messages along, which only a rule for that queue can mean.
        let general = self.action.filter(|&action| !holder.expires || action == Action::Log);
        (own.unwrap_or(self.limit(None)), rule.and_then(|rule| rule.action).or(general))
    }

    pub fn list(&self, query: ConsumerQuery) -> Vec<Holder> {
        if self.legacy {
            views::list_consumers(query).into_iter().map(Holder::from).collect()
        } else {
            views::list_holders(query)
        }
    }

    pub fn shortest_limit(&self) -> Millis {
        self.queues.iter().map(|rule| self.limit(rule.stalled_after)).fold(self.limit(None), Millis::min)
    }

    fn limit(&self, own: Option<Span>) -> Millis {
        own.or(self.stalled_after).map_or(DEFAULT_STALLED_AFTER, Span::millis)
    }
}
