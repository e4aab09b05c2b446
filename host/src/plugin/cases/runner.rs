//! Stands in for the core: dispatches a case's event on a chain of one plugin.

use std::sync::Arc;

use amqplug_core::frame::{Body, code};
use amqplug_core::policy::*;
use anyhow::Result;
use serde_json::{Value as Json, json};

use super::compare::{brief, mismatches};
use super::format::{self, Case, Event};
use super::outcome::{self, duration, merged, verdict};
use super::wire::{self, short};
use crate::plugin::host::views::ViewSource;
use crate::plugin::shared::lock;
use crate::plugin::{Chain, ChainEntry, SharedState, Slot};

const UPSTREAM: &str = "localhost:5672";

pub struct Runner {
    chain: Chain,
    shared: Arc<SharedState>,
}

pub struct CaseResult {
    /// Empty if the case passed.
    pub mismatches: Vec<String>,
    pub outcome: String,
    pub log: Vec<String>,
    pub was_called: bool,
}

impl Runner {
    pub fn new(slot: Slot) -> Self {
        Self { shared: slot.version.shared.clone(), chain: Chain::new(vec![ChainEntry::New(Box::new(slot))]) }
    }

    pub fn run(&mut self, case: &Case) -> Result<CaseResult> {
        self.shared.clock.advance(case.after.map(|span| span.0).unwrap_or_default());
        self.chain.slots.iter_mut().for_each(|slot| slot.reset_for_test(case.client.id));
        let (calls, faults) = (self.shared.calls(), self.shared.faults());
        let mut outcome = self.dispatch(case)?;
        let mut actions: Vec<_> = std::iter::from_fn(|| self.chain.next_action()).filter_map(outcome::action).collect();
        if self.shared.faults() > faults {
            outcome = json!({ "verdict": "fault", "text": self.shared.last_fault() });
            actions.clear();
        }
        let metrics = lock(&self.shared.series).totals();
        let (outcome, log) =
            (merged(outcome, json!({ "actions": actions, "metrics": metrics })), self.shared.take_log());
        let shown = outcome.as_object().into_iter().flatten().filter(|(_, value)| !is_empty(value));
        Ok(CaseResult {
            mismatches: mismatches(&case.expect, &outcome, &log),
            outcome: shown.map(|(key, value)| format!("{key} = {}", brief(value))).collect::<Vec<_>>().join(", "),
            log,
            was_called: self.shared.calls() > calls,
        })
    }

    fn dispatch(&mut self, case: &Case) -> Result<Json> {
        let (chain, client, channel) = (&mut self.chain, &case.client, case.channel);
        Ok(match &case.event {
            Event::Login(_) => outcome::login(chain.login(client)),
            Event::Gone(_) => {
                chain.gone(client);
                verdict("done")
            }
            Event::Method(given) => {
                let direction = match given.direction {
                    format::Direction::ToBroker => Direction::ToBroker,
                    format::Direction::ToClient => Direction::ToClient,
                };
                let (payload, prefetch) = (&wire::method(given)?, given.channel_prefetch);
                outcome::method(chain.method(&MethodEvent { client, channel, direction, prefetch, payload }))
            }
            Event::Publish(given) => self.message(case, given, None)?,
            Event::Delivery(given) => {
                let (queue, consumer_tag) =
                    (short(&given.queue)?, given.consumer_tag.as_deref().map(short).transpose()?);
                let delivery = Delivery {
                    queue,
                    consumer_tag,
                    delivery_tag: given.delivery_tag.unwrap_or(1),
                    redelivered: given.redelivered,
                    no_ack: given.no_ack,
                };
                self.message(case, given, Some(delivery))?
            }
            Event::Close(given) => self.close(case, given),
            Event::Cancel(given) => {
                match chain.cancel(&CancelEvent {
                    client,
                    channel,
                    tag: short(&given.tag)?,
                    queue: short(&given.queue)?,
                }) {
                    Some(hold) => json!({ "verdict": "hold", "duration": duration(hold) }),
                    None => verdict("forward"),
                }
            }
            Event::Lost(given) => {
                let alone = [format::Exposure::default()];
                let clients = given.clients.as_deref().unwrap_or(&alone).iter().map(|given| {
                    let format::Exposure {
                        unconfirmed, awaiting_confirm, unacked, consumers, transactions, held, ..
                    } = *given;
                    let client = given.client.unwrap_or(client.id);
                    Exposure { client, unconfirmed, awaiting_confirm, unacked, consumers, transactions, held }
                });
                let (upstream, cause) =
                    (given.upstream.as_deref().unwrap_or(UPSTREAM), cause(given.cause, given.code, &given.text));
                outcome::recovery(chain.link_lost(&Loss {
                    upstream,
                    user: &client.user,
                    vhost: &client.vhost,
                    cause: &cause,
                    clients: &clients.collect::<Vec<_>>(),
                }))
            }
            Event::DialFailed(given) => {
                let upstream = given.upstream.as_deref().unwrap_or(UPSTREAM);
                let candidates: Vec<_> = given.candidates.iter().map(String::as_str).collect();
                outcome::dial(chain.dial_failed(&DialFailure {
                    upstream,
                    candidates: if candidates.is_empty() { vec![upstream] } else { candidates },
                    cause: &cause(given.cause, given.code, &given.text),
                    user: given.user.as_deref(),
                    vhost: given.vhost.as_deref(),
                    attempt: given.attempt.unwrap_or(1),
                    held: given.held.unwrap_or(1),
                }))
            }
            Event::Restored(given) => {
                let (pause, consumers) = (given.pause.map(|span| span.0).unwrap_or_default(), given.consumers);
                chain.restored(&Restoration { client, pause, consumers, consumers_lost: given.consumers_lost });
                verdict("done")
            }
            Event::Terms(_) => outcome::terms(chain.terms(client)),
            Event::Setback(given) => outcome::setback(chain.setback(client, &setback(given))),
            Event::Tick(given) => {
                chain.tick_with(self.shared.clock.now(), &mut Some(Box::new(view_source(case, given)?)));
                verdict("done")
            }
        })
    }

    fn message(&mut self, case: &Case, given: &format::Message, delivery: Option<Delivery>) -> Result<Json> {
        let (properties, body) = (wire::properties(given)?, wire::body(given)?);
        let event = MessageEvent {
            client: &case.client,
            channel: case.channel,
            exchange: short(&given.exchange)?,
            routing_key: short(&given.routing_key)?,
            properties: &properties,
            size: body.len() as u64,
            body: Body::Plain(&body),
            delivery,
        };
        Ok(outcome::message(&event, self.chain.message(&event)))
    }

    fn close(&mut self, case: &Case, given: &format::Close) -> Json {
        let event = CloseEvent {
            client: &case.client,
            channel: case.channel,
            origin: match given.origin {
                format::Origin::Client => CloseOrigin::Client,
                format::Origin::Broker => CloseOrigin::Broker,
                format::Origin::ClientGone => CloseOrigin::ClientGone,
                format::Origin::Plugin => CloseOrigin::Plugin,
            },
            state: match given.state {
                format::State::Open => ChannelState::Open,
                format::State::Closing => ChannelState::Closing,
                format::State::Closed => ChannelState::Closed,
                format::State::NeverOpened => ChannelState::NeverOpened,
            },
            reply: &Reply::new(given.code.unwrap_or(code::SUCCESS), &given.text),
        };
        verdict(match self.chain.stray_close(&event) {
            CloseVerdict::Forward => "forward",
            CloseVerdict::Suppress => "suppress",
            CloseVerdict::Answer => "answer",
        })
    }
}

fn is_empty(value: &Json) -> bool {
    value.is_null() || *value == "" || *value == json!({}) || *value == json!([])
}

fn cause(kind: format::Cause, reply_code: Option<u16>, text: &str) -> Cause {
    match kind {
        format::Cause::Dropped => Cause::Dropped(text.into()),
        format::Cause::Closed => Cause::Closed(Reply::new(reply_code.unwrap_or(code::CONNECTION_FORCED), text)),
        format::Cause::Silent => Cause::Silent,
        format::Cause::Drained => Cause::Drained,
    }
}

fn setback(given: &format::Setback) -> Setback {
    let holding = |&format::Holding { ref queue, deliveries, exclusive, auto_delete, single_active_consumer }| {
        let traits = QueueTraits { exclusive, auto_delete, single_active_consumer, ..QueueTraits::default() };
        Holding { queue: queue.clone(), deliveries, traits }
    };
    let holdings = given.holdings.iter().map(holding).collect();
    let [waited, idle_for] = [given.waited, given.idle_for].map(|span| span.map(|span| span.0).unwrap_or_default());
    match given.kind {
        format::SetbackKind::LinkLost => Setback::LinkLost(Stake {
            is_planned: given.planned,
            holdings,
            uncopied_confirmed: given.uncopied_confirmed,
            uncopied_unconfirmed: given.uncopied_unconfirmed,
            untracked_deliveries: given.untracked_deliveries,
            unrepeatable: given.unrepeatable,
            has_unrecorded_topology: given.unrecorded_topology,
            request_age: given.request_age.map(|span| span.0),
        }),
        format::SetbackKind::DeliveriesGone => Setback::DeliveriesGone { holdings, waited, idle_for },
        format::SetbackKind::Refused => Setback::Refused {
            item: match given.item {
                format::Item::Exchange => Item::Exchange,
                format::Item::Queue => Item::Queue,
                format::Item::Binding => Item::Binding,
                format::Item::Consumer => Item::Consumer,
            },
            name: given.name.clone(),
            reply: Reply::new(given.code.unwrap_or(code::NOT_FOUND), &given.text),
            waited,
        },
    }
}

/// With no clients given, the tick sees the case's own.
fn view_source(case: &Case, given: &format::Tick) -> Result<ViewSource> {
    let mut clients = given.clients.iter().zip(1..).map(|(client, id)| client.build(id)).collect::<Result<Vec<_>>>()?;
    clients.extend(given.clients.is_empty().then(|| case.client.clone()));
    clients.sort_by_key(|client| client.id);
    let consumers = given.consumers.iter().zip(1..).map(|(given, id)| ConsumerView {
        id,
        client: given.client.unwrap_or(case.client.id),
        channel: given.channel.unwrap_or(case.channel),
        tag: given.tag.clone(),
        queue: given.queue.clone(),
        status: given.state.unwrap_or(ConsumerStatus::Active),
        prefetch: given.prefetch,
        no_ack: given.no_ack,
        unacked: given.unacked,
        settled: given.settled,
        stalled_for: given.stalled_for.map(|span| span.0).unwrap_or_default(),
        traits: QueueTraits {
            stream: given.stream,
            auto_delete: given.auto_delete,
            exclusive: given.exclusive,
            expires: given.expires,
            consumer_timeout: given.timeout.map(|span| span.0),
            ..QueueTraits::default()
        },
        transactional: given.transactional,
        cancel_notify: given.cancel_notify.unwrap_or(true),
        not_reading: given.not_reading,
        is_consuming: given.consuming.unwrap_or(true),
    });
    Ok(ViewSource::Fixed(clients, consumers.collect()))
}
