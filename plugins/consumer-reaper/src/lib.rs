//! Takes messages back from consumers that hold them and have stopped settling any.

mod remediation;
mod settings;

use std::time::Duration;

use amqplug_sdk::settings::Span;
use amqplug_sdk::views::{self, Consumer, ConsumerQuery, ConsumerState, Holder};
use amqplug_sdk::{Millis, Plugin, Reply, Subscriptions, actions, metrics, warn};

use crate::remediation::{Remediation, TransientQueues};
use crate::settings::Settings;

/// A consumer gets one action at most, so this keeps a tick within the limit on actions.
const PAGES_PER_TICK: usize = actions::MAX_PER_CALL / views::PAGE as usize;
const LINES_PER_TICK: u32 = 10;
const MAX_REMEMBERED: usize = 65_536;

/// A dead consumer that has been dealt with.
#[derive(Clone, Copy)]
struct Handled {
    id: u64,
    /// A higher count means that it has made progress since.
    settled: u64,
    only_logged: bool,
}

/// Sweeps the stalled consumers in order of id, over as many ticks as that takes.
struct Reaper {
    settings: Settings,
    shortest_limit: Millis,
    cursor: u64,
    /// In order of id. A sweep carries over those it meets again, which forgets the rest.
    last_sweep: Vec<Handled>,
    this_sweep: Vec<Handled>,
}

#[derive(Default)]
struct Tick {
    transient: TransientQueues,
    handled: u32,
}

impl Plugin for Reaper {
    type Settings = Settings;

    fn configure(settings: Settings) -> Result<(Self, Subscriptions), String> {
        let shortest_limit = settings.shortest_limit();
        if shortest_limit == 0 {
            return Err("stalled_after: must be above 0".into());
        }
        for remediation in
            [Remediation::Cancel, Remediation::CloseChannel, Remediation::CloseConnection, Remediation::Log("")]
        {
            metrics::count("reaped_total", &[("action", remediation.label())], 0);
        }
        let interval = Duration::from_millis((shortest_limit / 4).clamp(10, 5000));
        let reaper = Self { settings, shortest_limit, cursor: 0, last_sweep: Vec::new(), this_sweep: Vec::new() };
        Ok((reaper, Subscriptions::new().tick_every(interval)))
    }

    fn tick(&mut self) {
        let mut tick = Tick::default();
        for _ in 0..PAGES_PER_TICK {
            let stalled_for = Some(self.shortest_limit);
            let page = self.settings.list(ConsumerQuery { after: self.cursor, stalled_for, ..Default::default() });
            for holder in &page {
                self.cursor = holder.consumer.id;
                if let Some(handled) = self.examine(holder, &mut tick)
                    && self.this_sweep.len() < MAX_REMEMBERED
                {
                    self.this_sweep.push(handled);
                }
            }
            if page.len() < views::PAGE as usize {
                self.cursor = 0;
                self.last_sweep = std::mem::take(&mut self.this_sweep);
                break;
            }
        }
        if tick.handled > LINES_PER_TICK {
            warn!("and {} more stalled consumers", tick.handled - LINES_PER_TICK);
        }
    }
}

impl Reaper {
    /// Deals with a consumer if it is dead, and returns what to remember of it.
    fn examine(&self, holder: &Holder, tick: &mut Tick) -> Option<Handled> {
        let consumer = &holder.consumer;
        let index = self.last_sweep.binary_search_by_key(&consumer.id, |handled| handled.id).ok();
        let earlier = index.map(|index| self.last_sweep[index]).filter(|handled| handled.settled == consumer.settled);
        let (limit, action) = self.settings.for_holder(holder);
        let is_dead = consumer.state == ConsumerState::Active && consumer.stalled_for >= limit;
        if !is_dead || earlier.is_some_and(|handled| !handled.only_logged) {
            return earlier;
        }
        let remediation = Remediation::choose(holder, action, self.settings.legacy, &mut tick.transient);
        let only_logged = matches!(remediation, Remediation::Log(_));
        // One that cannot be remembered would be logged at every sweep.
        if only_logged && (earlier.is_some() || self.this_sweep.len() == MAX_REMEMBERED) {
            return earlier;
        }
        tick.handled += 1;
        apply(remediation, consumer, tick.handled <= LINES_PER_TICK);
        Some(Handled { id: consumer.id, settled: consumer.settled, only_logged })
    }
}

fn apply(remediation: Remediation, consumer: &Consumer, log: bool) {
    let Consumer { handle, queue, unacked, stalled_for, .. } = consumer;
    let stall = format!("settled none of its {unacked} deliveries for {}", Span::from_millis(*stalled_for));
    let who = if handle.tag.is_empty() { "basic.get".into() } else { format!("consumer '{}'", handle.tag) };
    let reason = |code, name| Reply::new(code, format!("{name} - consumer-reaper: {who} {stall}"));
    let (outcome, detail) = match remediation {
        Remediation::Cancel => {
            actions::cancel_consumer(handle, &reason(406, "PRECONDITION_FAILED"));
            ("cancelling it and requeueing them", "")
        }
        Remediation::CloseChannel => {
            actions::close_channel(handle.client, handle.channel, &reason(406, "PRECONDITION_FAILED"));
            ("closing its channel", "")
        }
        Remediation::CloseConnection => {
            actions::close_client(handle.client, &reason(320, "CONNECTION_FORCED"));
            ("closing its connection", if consumer.not_reading { ", which has stopped reading" } else { "" })
        }
        Remediation::Log(why) => ("leaving it alone: ", why),
    };
    metrics::count("reaped_total", &[("action", remediation.label())], 1);
    if log {
        let (client, channel) = (handle.client, handle.channel);
        warn!("{who} of queue '{queue}' (client {client}, channel {channel}) {stall}; {outcome}{detail}");
    }
}

amqplug_sdk::export!(Reaper);

#[cfg(test)]
mod tests;
