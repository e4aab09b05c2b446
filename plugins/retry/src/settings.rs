//! The rules.

use std::time::Duration;

use amqplug_sdk::ClientId;
use amqplug_sdk::settings::{Patterns, Span};
use serde::Deserialize;

use crate::topology::Destination;

const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Deserialize)]
pub struct Settings {
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
pub struct Rule {
    queue: Patterns,
    vhost: Option<Patterns>,
    delays: Vec<Span>,
    #[serde(default)]
    pub on_reject: OnReject,
    #[serde(default)]
    pub on_redelivery: OnRedelivery,
}

/// For a nack or reject without requeue.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnReject {
    #[default]
    Forward,
    Retry,
    Park,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnRedelivery {
    #[default]
    Forward,
    Retry,
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        for (index, rule) in self.rules.iter().enumerate() {
            if let Some(place) = rule.delays.iter().position(|delay| delay.0.is_zero() || delay.0 > LONGEST_DELAY) {
                return Err(format!("rules[{index}].delays[{place}]: must be from 1ms to 365 days"));
            }
        }
        Ok(())
    }

    pub fn rule_for(&self, client: ClientId, queue: &str) -> Option<&Rule> {
        self.rules.iter().find(|rule| rule.queue.matches(queue) && common::is_in_vhost(client, &rule.vhost))
    }
}

impl Rule {
    /// After this many failed tries, from 1. A parked message that is sent back gets all the delays again.
    pub fn destination(&self, tries: u32) -> Destination {
        let place = tries.saturating_sub(1) as usize % (self.delays.len() + 1);
        self.delays.get(place).map_or(Destination::Parked, |delay| Destination::Wait(delay.millis()))
    }
}
