//! What a guest has asked for in one call, beyond its verdict and its actions. It is checked whole, and then carried out.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amqplug_core::names::Names;
use amqplug_core::policy::{Call, CallRequest, ClientInfo, Disposition};

use super::quota::Quota;
use super::tickets::{State, Ticket};
use super::{Effects, Mark, Quotas, Recipient, Reply, Unsent};
use crate::plugin::bindings::calls::{self, Failure};
use crate::plugin::bindings::outcomes::Outcome;
use crate::plugin::bindings::{broker, http};
use crate::plugin::callout::Callout;
use crate::plugin::context::{CallContext, Subject};
use crate::plugin::convert::{self, span};
use crate::plugin::fault::Fault;
use crate::plugin::hashing::Verification;
use crate::plugin::host::clock::Clock;
use crate::plugin::spec::Mode;
use crate::plugin::stats::{Action, Event, Stats};
use crate::plugin::version::Version;

const MOST_DEFERRALS: u32 = 64;
/// A plugin's open calls may take one part in this many of its `memory` on each worker, and so may its marks.
const QUOTA_DIVISOR: u64 = 4;

const LONGEST_TIMER: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub struct Requests {
    pub wish: Option<Wish>,
    pub resumes: Vec<(u64, Vec<u8>)>,
    /// The note, and whether to keep the message.
    pub mark: Option<(Vec<u8>, bool)>,
    pub names: Option<Box<Names>>,
    pub calls: Vec<GuestCall>,
    /// Of all that the guest has handed over.
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub enum Wish {
    Absorb,
    Defer { ticket: u64, timeout: Duration },
}

pub struct GuestCall {
    pub context: calls::Context,
    pub client: Option<Arc<ClientInfo>>,
    pub request: Request,
}

pub enum Request {
    Wait,
    Http(http::Request),
    Verify { password: Vec<u8>, hash: String },
    Publish(Box<broker::Publication>),
    Method(Vec<u8>),
    Settle { receipt: u64, disposition: Disposition },
}

/// The plugin that asks, on its worker.
pub struct Author<'a> {
    pub version: &'a Arc<Version>,
    pub quotas: &'a Quotas,
    pub stats: &'a Stats,
}

type Checked = Result<Unsent, Failure>;

impl Requests {
    /// Returns the ticket, if the plugin has deferred the event. After a fault nothing has happened.
    pub fn carry_out(
        self,
        author: &Author,
        context: &CallContext,
        effects: &mut Effects,
    ) -> Result<Option<Arc<Ticket>>, Fault> {
        self.check_event(author, context)?;
        let (version, now) = (author.version, author.version.shared.clock.now());
        let mark = self.mark.map(|(note, keep)| {
            let to = author.recipient(
                &author.quotas.marks,
                context.client.cloned(),
                note.len(),
                if keep { context.message_size() } else { 0 },
            )?;
            let message = (keep && !to.permit.is_busy).then(|| context.message()).flatten();
            Ok::<_, Fault>(Mark { to, note, message, since: now })
        });
        let mark = mark.transpose()?;
        let calls =
            self.calls.into_iter().map(|call| author.check(call, context, effects)).collect::<Result<Vec<_>, _>>()?;

        let is_enforced = version.spec.mode == Mode::Enforce;
        let ticket = match (self.wish, context.client) {
            (Some(Wish::Defer { ticket: id, timeout }), Some(client)) if is_enforced => {
                let (plugin, state) = (version.shared.clone(), Mutex::new(State::Open));
                Some(Arc::new(Ticket { id, plugin, client: client.id, channel: context.channel(), timeout, state }))
            }
            _ => None,
        };
        ticket.iter().for_each(|ticket| effects.tickets.add(ticket));
        for (id, note) in self.resumes {
            effects.actions.extend(effects.tickets.end(id, &version.shared, State::Resumed(note)));
        }
        match mark {
            Some(mark) if mark.to.permit.is_busy => mark.report(Outcome::Busy, &effects.inbox),
            mark => effects.mark = mark,
        }
        if self.names.is_some() {
            author.count(Action::MapNames, context);
        }
        effects.names = self.names.filter(|_| is_enforced);
        calls.into_iter().for_each(|(call, reply)| author.start(call, reply, context, effects));
        Ok(ticket)
    }

    fn check_event(&self, author: &Author, context: &CallContext) -> Result<(), Fault> {
        let is_message = matches!(context.event, Event::Publish | Event::Delivery);
        let (can_absorb, can_defer) = match context.subject {
            Subject::Method(event) => (event.can_be_absorbed(), event.can_be_deferred()),
            _ => (is_message, is_message || matches!(context.event, Event::Login | Event::Settlement)),
        };
        let deferrals = context
            .progress
            .filter(|it| Arc::ptr_eq(&it.ticket.plugin, &author.version.shared))
            .map_or(0, |it| it.deferrals);
        let exports = |interface| author.version.code.exports.contains(&interface);
        let why = match self.wish {
            Some(Wish::Absorb) if !can_absorb => "this event cannot be absorbed",
            Some(Wish::Defer { .. }) if !can_defer => "this event cannot be deferred",
            Some(Wish::Defer { .. }) if deferrals >= MOST_DEFERRALS => "it has deferred this event 64 times",
            _ if self.mark.is_some() && !is_message => "only a publish or a delivery can be marked",
            _ if self.mark.is_some() && !exports("outcomes") => "it marks a message but does not export outcomes",
            _ if !self.calls.is_empty() && !exports("results") => "it makes a call but does not export results",
            _ if self.names.is_some() && context.event != Event::Login => "names can be mapped only during a login",
            _ => return Ok(()),
        };
        Err(Fault::invalid(why))
    }
}

impl Author<'_> {
    fn recipient(
        &self,
        quota: &Quota,
        client: Option<Arc<ClientInfo>>,
        note: usize,
        message: u64,
    ) -> Result<Recipient, Fault> {
        let permit = quota.take(self.version.spec.memory / QUOTA_DIVISOR, note, message)?;
        Ok(Recipient { plugin: self.version.shared.clone(), client, permit })
    }

    fn check(&self, call: GuestCall, event: &CallContext, effects: &Effects) -> Result<(Checked, Reply), Fault> {
        let GuestCall { context, client, request } = call;
        let checked = match request {
            Request::Wait => Ok(Unsent::Wait(span(context.timeout).min(LONGEST_TIMER))),
            Request::Http(request) => Callout::new(request, self.version, span(context.timeout))
                .map(|it| Unsent::Http(Box::new(it)))
                .map_err(Failure::Unreachable),
            Request::Verify { password, hash } => {
                Verification::new(password, &hash).map(Unsent::Verify).map_err(Failure::Unreachable)
            }
            Request::Publish(publication) => {
                let (mandatory, message) =
                    (publication.mandatory, convert::publication(*publication, || event.message())?);
                Ok(Unsent::Broker(CallRequest::Publish { message, mandatory }))
            }
            Request::Method(payload) => Ok(Unsent::Broker(CallRequest::Method(payload))),
            Request::Settle { receipt, disposition } => {
                Ok(Unsent::Broker(CallRequest::Settle { receipt, disposition }))
            }
        };
        let size = match &checked {
            Ok(Unsent::Http(callout)) => callout.weight(),
            Ok(Unsent::Verify(verification)) => verification.weight(),
            Ok(Unsent::Broker(CallRequest::Publish { message, .. })) => message.properties.len() + message.body.len(),
            Ok(Unsent::Broker(CallRequest::Method(payload))) => payload.len(),
            _ => 0,
        };
        let to = self.recipient(&self.quotas.calls, client, context.note.len(), size as u64)?;
        let checked = if to.permit.is_busy { Err(Failure::Busy) } else { checked };
        Ok((checked, Reply { to, context, inbox: effects.inbox.clone() }))
    }

    fn start(&self, call: Checked, reply: Reply, event: &CallContext, effects: &mut Effects) {
        let (shared, timeout) = (&self.version.shared, span(reply.context.timeout));
        match call {
            Err(failure) => reply.fail(failure),
            Ok(Unsent::Http(_)) if !self.count(Action::Http, event) => reply.fail(Failure::Shadow),
            Ok(Unsent::Broker(_)) if !self.count(Action::Broker, event) => reply.fail(Failure::Shadow),
            Ok(call) if !matches!(shared.clock, Clock::Running(_)) => effects.unsent.push_back((call, reply)),
            Ok(Unsent::Wait(wait)) => effects.start_timer(shared.clock.now() + wait, reply),
            Ok(Unsent::Http(callout)) => callout.start(reply),
            Ok(Unsent::Verify(verification)) => verification.start(timeout, |result| reply.send(result, None)),
            Ok(Unsent::Broker(request)) => match reply.to.client.clone() {
                Some(client) => {
                    let on_result = Box::new(|result| {
                        let (result, message) = convert::call_result(result);
                        reply.send(result, message);
                    });
                    effects.calls.push_back(Call { client, author: shared.id, request, timeout, on_result });
                }
                None => reply.fail(Failure::Refused(convert::no_such_client())),
            },
        }
    }

    /// False if it is only counted.
    fn count(&self, action: Action, event: &CallContext) -> bool {
        let mode = self.version.spec.mode;
        self.stats.actions[mode as usize][action as usize].add(1);
        if mode == Mode::Shadow {
            self.version.log.shadow(|| format!("{}: {}", event.describe(), action.name()));
        }
        mode == Mode::Enforce
    }
}
