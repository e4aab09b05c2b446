//! Stands in for the core around a chain of one plugin: it answers calls, and offers deferred events again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use amqplug_core::policy::*;
use serde_json::{Value as Json, json};

use super::outcome::{self, merged, verdict};
use crate::plugin::bindings::calls;
use crate::plugin::effects::Unsent;
use crate::plugin::fault::Fault;
use crate::plugin::{Chain, ChainEntry, SharedState, Slot};

/// Ends a plugin that answers each result with another call.
const MOST_NOTICES: usize = 10_000;

/// What a call comes to.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Answer {
    Result(calls::CallResult, Option<OwnedMessage>),
    /// A timer runs on the clock, and anything else stays open.
    Later,
}

pub type Script<'a> = &'a mut dyn FnMut(&Unsent) -> Answer;

pub struct Stage {
    pub chain: Chain,
    pub shared: Arc<SharedState>,
    /// These are of the present event.
    counts: [u64; 3],
    calls: Vec<Json>,
    deferrals: u32,
    took: Duration,
}

/// What an event has led to.
pub struct Played {
    /// As a test case's `expect` would have it.
    pub outcome: Json,
    /// None if the plugin was not called.
    pub took: Option<Duration>,
    pub backtrace: Vec<String>,
    pub log: Vec<String>,
}

impl Stage {
    pub fn new(slot: Slot) -> Self {
        let shared = slot.version.shared.clone();
        let chain = Chain::new(vec![ChainEntry::New(Box::new(slot))]);
        let mut stage = Self { chain, shared, counts: [0; 3], calls: Vec::new(), deferrals: 0, took: Duration::ZERO };
        stage.counts = stage.count();
        stage
    }

    fn count(&self) -> [u64; 3] {
        [self.shared.calls(), self.shared.faults(), self.shared.skipped()]
    }

    pub fn timed<T>(&mut self, call: impl FnOnce(&mut Chain) -> T) -> T {
        let started = Instant::now();
        let answer = call(&mut self.chain);
        self.took += started.elapsed();
        answer
    }

    /// Answers calls and delivers results and outcomes, until none is left.
    pub fn run(&mut self, script: Script) {
        for _ in 0..MOST_NOTICES {
            while let Some((call, reply)) = self.chain.effects.unsent.pop_front() {
                self.calls.push(outcome::call(&call));
                let answer = match &call {
                    Unsent::Verify(verification) => Answer::Result(verification.run(), None),
                    _ => script(&call),
                };
                match (answer, call) {
                    (Answer::Result(result, message), _) => reply.send(result, message),
                    (Answer::Later, Unsent::Wait(wait)) => {
                        self.chain.effects.start_timer(self.shared.clock.now() + wait, reply)
                    }
                    (Answer::Later, _) => {}
                }
            }
            let now = self.shared.clock.now();
            if !self.timed(|chain| chain.deliver_notice(now)) {
                return;
            }
        }
    }

    /// None if the event stays deferred.
    fn offer<V>(&mut self, script: Script, mut ask: impl FnMut(&mut Chain, Resumed) -> Result<V, Ticket>) -> Option<V> {
        let mut resumed = None;
        loop {
            let Ticket { bookmark, .. } = match self.timed(|chain| ask(chain, resumed.take())) {
                Ok(verdict) => return Some(verdict),
                Err(ticket) => ticket,
            };
            self.deferrals += 1;
            self.run(script);
            resumed = Some(Some(bookmark).filter(|bookmark| bookmark.is_resumed())?);
        }
    }

    pub fn login(&mut self, client: &Arc<ClientInfo>, password: &[u8], script: Script) -> Json {
        let given = self.offer(script, |chain, resumed| match chain.login(client, password, resumed) {
            LoginVerdict::Defer(ticket) => Err(ticket),
            given => Ok(given),
        });
        given.map_or_else(|| verdict("defer"), outcome::login)
    }

    pub fn method(&mut self, event: &MethodEvent, script: Script) -> Json {
        let given = self.offer(script, |chain, resumed| match chain.method(event, resumed) {
            MethodVerdict::Defer(_, ticket) => Err(ticket),
            given => Ok(given),
        });
        given.map_or_else(|| verdict("defer"), outcome::method)
    }

    /// None if it stays deferred. Its mark is taken out.
    pub fn message(&mut self, event: &MessageEvent, script: Script) -> Option<(MessageVerdict, Option<Mark>)> {
        let given = self.offer(script, |chain, resumed| match chain.message(event, resumed) {
            MessageVerdict::Defer(_, ticket) => Err(ticket),
            given => Ok(given),
        });
        Some(match given? {
            MessageVerdict::Amend { rewrite: None, hold: Duration::ZERO, mark } => (MessageVerdict::Forward, mark),
            MessageVerdict::Amend { rewrite, hold, mark } => {
                (MessageVerdict::Amend { rewrite, hold, mark: None }, mark)
            }
            other => (other, None),
        })
    }

    /// Returns what the broker would be told, or "defer".
    pub fn settle(&mut self, event: &SettlementEvent, mut mark: Mark, script: Script) -> &'static str {
        let given = self.offer(script, |chain, resumed| match chain.settlement(event, &mut *mark, resumed) {
            SettlementVerdict::Defer(ticket) => Err(ticket),
            SettlementVerdict::Settle(disposition) => Ok(disposition),
        });
        given.inspect(|&disposition| mark.end(Outcome::Settled(disposition))).map_or("defer", outcome::disposition)
    }

    /// Ends the event, whose verdict has led to `outcome`.
    pub fn finish(&mut self, outcome: Json, script: Script) -> Played {
        self.run(script);
        let actions: Vec<_> = std::iter::from_fn(|| self.chain.next_action()).filter_map(outcome::action).collect();
        let counts = self.count();
        let [was_called, has_faulted, was_skipped] = [0, 1, 2].map(|kind| counts[kind] > self.counts[kind]);
        let (calls, deferrals) = (std::mem::take(&mut self.calls), std::mem::take(&mut self.deferrals));
        let (fault, took) = (self.shared.last_fault().filter(|_| has_faulted), std::mem::take(&mut self.took));
        self.counts = counts;
        let mut outcome = match &fault {
            Some(Fault { text, .. }) => {
                json!({ "verdict": "fault", "text": text, "actions": [], "calls": calls, "deferrals": deferrals })
            }
            None if was_skipped => json!({ "verdict": "skipped", "text": "it keeps failing" }),
            None => merged(outcome, json!({ "actions": actions, "calls": calls, "deferrals": deferrals })),
        };
        let verdict = outcome["verdict"].take();
        self.chain.slots.iter().for_each(|slot| slot.version.settings.mask.hide_in_json(&mut outcome));
        outcome["verdict"] = verdict;
        let backtrace = fault.map(|fault| fault.backtrace).unwrap_or_default();
        Played { outcome, took: was_called.then_some(took), backtrace, log: self.shared.take_log() }
    }
}
