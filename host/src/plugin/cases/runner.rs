//! Stands in for the core: dispatches a case's event on a chain of one plugin.

use amqplug_core::frame::{Body, code};
use amqplug_core::policy::*;
use anyhow::{Result, bail};
use serde_json::{Value as Json, json};

use super::compare::{brief, mismatches};
use super::format::{self, Case, Ending, Event};
use super::outcome::{self, merged, verdict};
use super::results;
use super::stage::{Answer, Played, Script, Stage};
use super::wire::{self, short};
use crate::plugin::Slot;
use crate::plugin::effects::Unsent;
use crate::plugin::host::views::ViewSource;
use crate::plugin::shared::lock;

const UPSTREAM: &str = "localhost:5672";

pub struct Runner {
    stage: Stage,
    /// Those whose cases gave them no end.
    open_marks: Vec<Mark>,
}

pub struct CaseResult {
    /// Empty if the case passed.
    pub mismatches: Vec<String>,
    pub outcome: String,
    pub log: Vec<String>,
    pub backtrace: Vec<String>,
    /// Why the plugin was not called, if it was not.
    pub passed_by: Option<String>,
}

impl Runner {
    pub fn new(slot: Slot) -> Self {
        Self { stage: Stage::new(slot), open_marks: Vec::new() }
    }

    pub fn run(&mut self, case: &Case) -> Result<CaseResult> {
        let shared = self.stage.shared.clone();
        shared.clock.advance(case.after.map(|span| span.0).unwrap_or_default());
        self.stage.chain.slots.iter_mut().for_each(|slot| slot.reset_for_test(case.client.id));
        let mut answers = case.results.iter().map(results::answer).collect::<Result<Vec<_>>>()?.into_iter();
        let script = &mut |call: &Unsent| {
            let answer = answers.next();
            if let (Unsent::Wait(wait), Some(_)) = (call, &answer) {
                shared.clock.advance(*wait);
            }
            answer.unwrap_or(Answer::Later)
        };
        // Timers of earlier cases may have run out.
        self.stage.run(script);
        let outcome = self.dispatch(case, script)?;
        let Played { outcome, took, backtrace, log } = self.stage.finish(outcome, script);

        let outcome = merged(outcome, json!({ "metrics": lock(&shared.series).totals() }));
        let shown = outcome.as_object().into_iter().flatten().filter(|(key, value)| !outcome::is_unset(key, value));
        let unused =
            (answers.len() > 0).then(|| format!("results: {} left for which the plugin made no call", answers.len()));
        Ok(CaseResult {
            mismatches: mismatches(&case.expect, &outcome, &log).into_iter().chain(unused).collect(),
            outcome: shown.map(|(key, value)| format!("{key} = {}", brief(value))).collect::<Vec<_>>().join(", "),
            log,
            backtrace,
            passed_by: took.is_none().then(|| self.why_not_called(&case.event)),
        })
    }

    fn why_not_called(&self, event: &Event) -> String {
        let routes: String = self.stage.chain.slots.iter().map(|slot| slot.subscribed.routes.describe()).collect();
        match event {
            Event::Publish(_) if !routes.is_empty() => format!("the plugin subscribes only to publishes{routes}"),
            _ => "the plugin does not subscribe to this event".into(),
        }
    }

    fn dispatch(&mut self, case: &Case, script: Script) -> Result<Json> {
        let (chain, client, channel) = (&mut self.stage.chain, &case.client, case.channel);
        Ok(match &case.event {
            _ if case.then.is_some() && !matches!(case.event, Event::Publish(_) | Event::Delivery(_)) => {
                bail!("`then` is for a publish or a delivery")
            }
            Event::Login(given) => self.stage.login(client, given.password.as_bytes(), script),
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
                self.stage.method(&MethodEvent { client, channel, direction, prefetch, payload }, script)
            }
            Event::Publish(given) => self.message(case, given, None, script)?,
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
                self.message(case, given, Some(delivery), script)?
            }
            Event::Close(given) => self.close(case, given),
            Event::Cancel(given) => {
                let (tag, queue) = (short(&given.tag)?, short(&given.queue)?);
                outcome::cancel(chain.cancel(&CancelEvent { client, channel, tag, queue }))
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
                chain.tick_with(self.stage.shared.clock.now(), &mut Some(Box::new(view_source(case, given)?)));
                verdict("done")
            }
        })
    }

    fn message(
        &mut self,
        case: &Case,
        given: &format::Message,
        delivery: Option<Delivery>,
        script: Script,
    ) -> Result<Json> {
        let (properties, body) = (wire::properties(given)?, wire::body(given)?);
        let event = MessageEvent {
            client: &case.client,
            channel: case.channel,
            mode: case.mode,
            exchange: short(&given.exchange)?,
            routing_key: short(&given.routing_key)?,
            properties: &properties,
            size: body.len() as u64,
            body: Body::Plain(&body),
            delivery,
        };
        let Some((given, mark)) = self.stage.message(&event, script) else { return Ok(verdict("defer")) };
        let outcome = merged(outcome::message(&event, given), json!({ "marked": mark.is_some() }));
        let settled = mark.and_then(|mark| self.end(mark, case, script));
        Ok(merged(outcome, json!({ "settled": settled })))
    }

    /// Returns what the broker would be told, if the client settles the message.
    fn end(&mut self, mark: Mark, case: &Case, script: Script) -> Option<&'static str> {
        let ending = match case.then {
            None => {
                self.open_marks.push(mark);
                return None;
            }
            Some(Ending::Lost) => return None,
            Some(Ending::Confirmed) => Outcome::Confirmed,
            Some(Ending::Nacked) => Outcome::Nacked,
            Some(Ending::Returned) => Outcome::Returned,
            Some(Ending::Sent) => Outcome::Sent,
            Some(Ending::Ack) => Outcome::Settled(Disposition::Ack),
            Some(Ending::Requeue) => Outcome::Settled(Disposition::Requeue),
            Some(Ending::Discard) => Outcome::Settled(Disposition::Discard),
        };
        let Outcome::Settled(disposition) = ending else {
            mark.end(ending);
            return None;
        };
        let event = SettlementEvent { client: &case.client, channel: case.channel, disposition, transactional: false };
        Some(self.stage.settle(&event, mark, script))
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
        outcome::close(self.stage.chain.stray_close(&event))
    }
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
