//! Plays a recording's events to one plugin, on the recording's clock.
//!
//! A recording has no results or outcomes, so each broker call succeeds and each marked message is confirmed or acked.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::frame::{Body, Method};
use amqplug_core::policy::{self, *};
use amqplug_core::{Policy, Time};
use anyhow::{Context, Result};
use serde_json::{Value as Json, json};

use super::format::{Event, Line, Message};
use crate::plugin::Slot;
use crate::plugin::bindings::calls::{self, Declared, Failure};
use crate::plugin::cases::outcome::{self, merged, verdict};
use crate::plugin::cases::{Answer, Played, Stage};
use crate::plugin::convert::text;
use crate::plugin::effects::Unsent;
use crate::plugin::host::views::ViewSource;

/// Views are recorded each second, so only an edited file has a longer pause than this many ticks.
const MOST_TICKS_IN_A_PAUSE: usize = 1000;
/// Keeps an edited time within what the clocks can add to.
const LATEST: Duration = Duration::from_secs(100 * 365 * 86_400);

pub struct Player {
    stage: Stage,
    start: Time,
    clients: HashMap<u64, Arc<ClientInfo>>,
    /// By worker.
    views: BTreeMap<usize, (Vec<Arc<ClientInfo>>, Vec<ConsumerView>)>,
    /// Messages whose bodies the plugin wants and the recording lacks.
    pub missing_bodies: u64,
}

fn usual(call: &Unsent) -> Answer {
    let result = match call {
        Unsent::Wait(_) | Unsent::Verify(_) => return Answer::Later,
        Unsent::Http(_) => calls::CallResult::Failed(Failure::Unreachable("a replay makes no requests".into())),
        Unsent::Broker(CallRequest::Method(payload)) => match Method::parse(payload) {
            Ok(Method::QueueDeclare { queue, .. }) => {
                calls::CallResult::Declared(Declared { queue: text(queue).into(), messages: 0, consumers: 0 })
            }
            Ok(Method::BasicGet { .. }) => calls::CallResult::Empty,
            _ => calls::CallResult::Done,
        },
        Unsent::Broker(_) => calls::CallResult::Done,
    };
    Answer::Result(result, None)
}

impl Player {
    pub fn new(slot: Slot) -> Self {
        let stage = Stage::new(slot);
        Self {
            start: stage.shared.clock.now(),
            stage,
            clients: HashMap::new(),
            views: BTreeMap::new(),
            missing_bodies: 0,
        }
    }

    /// Moves the clock to `at`, and returns what came of the ticks and timers on the way.
    pub fn advance(&mut self, at: u64) -> Vec<Played> {
        let (target, mut ticks) = (self.start + Duration::from_micros(at).min(LATEST), Vec::new());
        while let Some(due) =
            self.stage.chain.next_tick().filter(|due| *due <= target && ticks.len() < MOST_TICKS_IN_A_PAUSE)
        {
            self.move_clock_to(due);
            let mut views = Some(Box::new(self.view_source()));
            self.stage.timed(|chain| chain.tick_with(due, &mut views));
            ticks.push(self.finish(verdict("done")));
        }
        self.move_clock_to(target);
        ticks
    }

    fn move_clock_to(&self, time: Time) {
        self.stage.shared.clock.advance(time.saturating_sub(self.stage.shared.clock.now()));
    }

    fn finish(&mut self, outcome: Json) -> Played {
        let mut played = self.stage.finish(outcome, &mut usual);
        played
            .outcome
            .as_object_mut()
            .into_iter()
            .for_each(|parts| parts.retain(|key, value| !outcome::is_unset(key, value)));
        played
    }

    /// None for a line that is no event.
    pub fn play(&mut self, line: &Line) -> Result<Option<Played>> {
        match &line.event {
            Event::Client { user, vhost, peer, properties } => {
                let id = line.client.context("it names no client")?;
                let (user, vhost, properties) = (user.as_str().into(), vhost.as_str().into(), properties.0[..].into());
                self.clients.insert(
                    id,
                    Arc::new(ClientInfo { id, peer: *peer, user, vhost, properties, ..ClientInfo::default() }),
                );
            }
            Event::Views(views) => {
                let clients = views.clients.iter().filter_map(|id| self.clients.get(id).cloned()).collect();
                self.views.insert(views.worker, (clients, views.consumers.clone()));
            }
            Event::Gap(_) => {}
            _ => return self.dispatch(line).map(|outcome| Some(self.finish(outcome))),
        }
        Ok(None)
    }

    fn dispatch(&mut self, line: &Line) -> Result<Json> {
        match &line.event {
            Event::Lost { upstream, user, vhost, cause, clients } => Ok(outcome::recovery(
                self.stage.timed(|chain| chain.link_lost(&Loss { upstream, user, vhost, cause, clients })),
            )),
            Event::DialFailed(dial) => {
                let failure = DialFailure {
                    upstream: &dial.upstream,
                    candidates: dial.candidates.iter().map(String::as_str).collect(),
                    user: dial.user.as_deref(),
                    vhost: dial.vhost.as_deref(),
                    cause: &dial.cause,
                    attempt: dial.attempt,
                    held: dial.held,
                };
                Ok(outcome::dial(self.stage.timed(|chain| chain.dial_failed(&failure))))
            }
            event => {
                let client = line.client.and_then(|id| self.clients.get(&id)).cloned();
                Ok(self.dispatch_for(&client.context("no earlier line says who its client is")?, event))
            }
        }
    }

    fn dispatch_for(&mut self, client: &Arc<ClientInfo>, event: &Event) -> Json {
        let stage = &mut self.stage;
        match *event {
            Event::Login => return stage.login(client, &[], &mut usual),
            Event::Method { channel, direction, prefetch, ref payload } => {
                return stage
                    .method(&MethodEvent { client, channel, direction, prefetch, payload: &payload.0 }, &mut usual);
            }
            Event::Message(ref message) => return self.message(client, message),
            Event::Close { channel, origin, state, ref reply, stray } => {
                return outcome::close(
                    stage.timed(|chain| chain.on_close(&CloseEvent { client, channel, origin, state, reply }, stray)),
                );
            }
            Event::Cancel { channel, ref tag, ref queue } => {
                let event = CancelEvent { client, channel, tag: tag.as_bytes(), queue: queue.as_bytes() };
                return outcome::cancel(stage.timed(|chain| chain.cancel(&event)));
            }
            Event::Terms => return outcome::terms(stage.timed(|chain| chain.terms(client))),
            Event::Setback(ref setback) => {
                return outcome::setback(stage.timed(|chain| chain.setback(client, setback)));
            }
            Event::Restored { pause, consumers, consumers_lost } => {
                stage.timed(|chain| chain.restored(&Restoration { client, pause, consumers, consumers_lost }));
            }
            Event::Gone => {
                stage.timed(|chain| chain.gone(client));
                self.clients.remove(&client.id);
            }
            Event::Client { .. } | Event::Gap(_) | Event::Views(_) | Event::Lost { .. } | Event::DialFailed(_) => {}
        }
        verdict("done")
    }

    fn message(&mut self, client: &Arc<ClientInfo>, message: &Message) -> Json {
        let wanted = &self.stage.chain.slots[0].subscribed;
        let parts = if message.delivery.is_some() { wanted.deliveries } else { wanted.publishes };
        self.missing_bodies += u64::from(message.body.is_none() && parts.is_some_and(|parts| parts.body));
        let zeros = vec![0; if message.body.is_none() { message.size as usize } else { 0 }];
        let event = MessageEvent {
            client,
            channel: message.channel,
            mode: message.mode,
            exchange: message.exchange.as_bytes(),
            routing_key: message.routing_key.as_bytes(),
            properties: &message.properties.0,
            size: message.size,
            body: Body::Plain(message.body.as_ref().map_or(&zeros, |body| &body.0)),
            delivery: message.delivery.as_ref().map(|delivery| policy::Delivery {
                queue: delivery.queue.as_bytes(),
                consumer_tag: delivery.consumer_tag.as_deref().map(str::as_bytes),
                delivery_tag: delivery.delivery_tag,
                redelivered: delivery.redelivered,
                no_ack: delivery.no_ack,
            }),
        };
        let Some((given, mark)) = self.stage.message(&event, &mut usual) else { return verdict("defer") };
        let outcome = outcome::change(&event, given);
        match (mark, event.delivery) {
            (None, _) => return outcome,
            (Some(mark), None) => mark.end(Outcome::Confirmed),
            (Some(mark), Some(delivery)) if delivery.no_ack => mark.end(Outcome::Sent),
            (Some(mark), Some(_)) => {
                let ack = SettlementEvent {
                    client,
                    channel: event.channel,
                    disposition: Disposition::Ack,
                    transactional: false,
                };
                return merged(
                    outcome,
                    json!({ "marked": true, "settled": self.stage.settle(&ack, mark, &mut usual) }),
                );
            }
        }
        merged(outcome, json!({ "marked": true }))
    }

    /// All workers' views as one. Each numbers its consumers by itself, so they are told apart by a multiple.
    fn view_source(&self) -> ViewSource {
        let (mut clients, mut consumers) = (Vec::new(), Vec::new());
        for (&worker, (own_clients, own_consumers)) in &self.views {
            clients.extend(own_clients.iter().cloned());
            let id = |view: &ConsumerView| view.id.wrapping_mul(1024).wrapping_add(worker as u64);
            consumers.extend(own_consumers.iter().map(|view| ConsumerView { id: id(view), ..view.clone() }));
        }
        clients.sort_by_key(|client| client.id);
        consumers.sort_by_key(|view| view.id);
        ViewSource::Fixed(clients, consumers)
    }
}
