//! Shows frames, messages and closes to the plugins, and checks what they return.

use std::time::Duration;

use super::request::Request;
use crate::close_reason::{Checked, CloseReason};
use crate::context::Context;
use crate::frame::{ContentHeader, Method, MethodId, Properties, code};
use crate::message::{Content, Edit};
use crate::policy::{
    ChannelMode, ChannelState, CloseEvent, CloseOrigin, CloseVerdict, Delivery, Direction, Filtering, MessageEvent,
    MessageVerdict, MethodEvent, MethodVerdict, Reply, Resumed, Rewrite, local_answer,
};
use crate::rabbitmq::errors;
use crate::session::Session;
use crate::settings::Limits;

/// The plugins' verdict on a message, once it has been checked.
pub enum Verdict {
    /// Possibly with other contents, and possibly later. If it is deferred, its filtering is still due.
    Pass(Option<Box<Edit>>, Duration, Filtering),
    Absorb,
    Reject {
        reply: Reply,
        requeue: bool,
    },
}

impl Verdict {
    pub const PASS: Self = Self::Pass(None, Duration::ZERO, Filtering::Done(None));
}

/// The channel that an event is about. It need not be open.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub session: &'a Session,
    pub channel: u16,
    pub prefetch: u16,
    pub mode: ChannelMode,
}

impl<'a> Subject<'a> {
    pub fn unopened(session: &'a Session, channel: u16) -> Self {
        Self { session, channel, prefetch: 0, mode: ChannelMode::Plain }
    }

    #[inline(always)]
    fn ask(self, direction: Direction, payload: &[u8], resumed: Resumed, cx: &mut Context) -> MethodVerdict {
        if (resumed.is_none() && !cx.interests.wants(direction, MethodId::of(payload))) || self.session.info().is_caller
        {
            return MethodVerdict::Forward;
        }
        let Self { session, channel, prefetch, .. } = self;
        cx.policy.method(&MethodEvent { client: session.info(), channel, direction, prefetch, payload }, resumed)
    }

    /// For the methods that can be refused and not replaced.
    #[inline(always)]
    pub fn filter_method(self, direction: Direction, payload: &[u8], cx: &mut Context) -> Checked {
        match self.ask(direction, payload, None, cx) {
            MethodVerdict::Refuse(reply) => Err(CloseReason::new(reply, MethodId::of(payload))),
            MethodVerdict::Forward | MethodVerdict::Replace(_) | MethodVerdict::Absorb | MethodVerdict::Defer(..) => {
                Ok(())
            }
        }
    }

    /// For the methods of a channel's close, which nothing can stop.
    pub fn show_method(self, direction: Direction, payload: &[u8], cx: &mut Context) {
        self.ask(direction, payload, None, cx);
    }

    /// True if a plugin has absorbed it.
    pub fn filter_request(self, request: &mut Request, cx: &mut Context) -> Checked<bool> {
        let (about, resumed) = (request.id(), request.resume());
        let invalid =
            |what| CloseReason::error(code::PRECONDITION_FAILED, about, format_args!("a plugin's {what} is not valid"));
        let (replacement, ticket) = match self.ask(Direction::ToBroker, request.payload(), resumed, cx) {
            MethodVerdict::Forward => (None, None),
            MethodVerdict::Refuse(reply) => return Err(CloseReason::new(reply, about)),
            MethodVerdict::Replace(payload) => (Some(payload), None),
            MethodVerdict::Defer(payload, ticket) => (payload, Some(ticket)),
            MethodVerdict::Absorb => {
                return request.method().and_then(local_answer).map(|_| true).ok_or_else(|| invalid("answer"));
            }
        };
        let method = replacement
            .as_ref()
            .map(|payload| check_replacement(about, payload, cx.limits()).ok_or_else(|| invalid("replacement")));
        request.note_verdict(method.transpose()?, ticket.map(|ticket| cx.defer(ticket)));
        Ok(false)
    }

    /// `delivery` is None for a publish.
    #[inline(always)]
    pub fn filter_message(
        self,
        content: &Content,
        (exchange, routing_key): (&[u8], &[u8]),
        delivery: Option<Delivery>,
        resumed: Resumed,
        cx: &mut Context,
    ) -> Verdict {
        let is_wanted = if delivery.is_some() { cx.interests.deliveries } else { cx.interests.publishes };
        if (resumed.is_none() && !is_wanted) || self.session.info().is_caller {
            return Verdict::PASS;
        }
        let (client, channel, properties, size) = (self.session.info(), self.channel, content.properties, content.size);
        let (mode, body) = (self.mode, content.body());
        let event = MessageEvent { client, channel, mode, exchange, routing_key, properties, size, body, delivery };
        check_verdict(content.method, cx.policy.message(&event, resumed), cx)
    }

    pub fn show_close(self, origin: CloseOrigin, state: ChannelState, reply: &Reply, cx: &mut Context) {
        if !self.session.info().is_caller {
            cx.policy.close(&CloseEvent { client: self.session.info(), channel: self.channel, origin, state, reply });
        }
    }

    pub fn filter_stray_close(self, state: ChannelState, reply: &Reply, cx: &mut Context) -> CloseVerdict {
        let (client, channel) = (self.session.info(), self.channel);
        cx.policy.stray_close(&CloseEvent { client, channel, origin: CloseOrigin::Client, state, reply })
    }
}

/// `method` is that of the message.
#[inline(always)]
pub fn check_verdict(method: &[u8], verdict: MessageVerdict, cx: &Context) -> Verdict {
    let (rewrite, hold, filtering) = match verdict {
        MessageVerdict::Absorb => return Verdict::Absorb,
        MessageVerdict::Defer(rewrite, ticket) => (rewrite, Duration::ZERO, Filtering::Due(Some(cx.defer(ticket)))),
        MessageVerdict::Forward => return Verdict::PASS,
        MessageVerdict::Reject { reply, requeue } => return Verdict::Reject { reply, requeue },
        MessageVerdict::Amend { rewrite, hold, mark } => {
            (rewrite, hold.min(cx.limits().max_hold), Filtering::Done(mark))
        }
    };
    match rewrite.map(|rewrite| check_rewrite(method, *rewrite, cx.limits())).transpose() {
        Ok(edit) => Verdict::Pass(edit, hold, filtering),
        Err(why) => {
            let detail = format_args!("a plugin's change to the message is not valid: {why}");
            Verdict::Reject { reply: CloseReason::general(code::PRECONDITION_FAILED, detail).reply, requeue: true }
        }
    }
}

fn check_replacement<'a>(original: MethodId, payload: &'a [u8], limits: &Limits) -> Option<Method<'a>> {
    let is_replaceable = matches!(
        original,
        MethodId::EXCHANGE_DECLARE
            | MethodId::EXCHANGE_BIND
            | MethodId::EXCHANGE_UNBIND
            | MethodId::QUEUE_DECLARE
            | MethodId::QUEUE_BIND
            | MethodId::QUEUE_UNBIND
            | MethodId::BASIC_QOS
            | MethodId::BASIC_CONSUME
    );
    let method = Method::parse_checked(payload, limits.table_depth).ok()?;
    (is_replaceable && method.id() == original && errors::check_request(method).is_ok()).then_some(method)
}

fn check_rewrite(method: &[u8], rewrite: Rewrite, limits: &Limits) -> Result<Box<Edit>, String> {
    Properties::check(&rewrite.properties, limits.table_depth).map_err(|why| why.to_string())?;
    if rewrite.exchange.len() > 255 || rewrite.routing_key.len() > 255 {
        return Err("the exchange or routing key is longer than 255 bytes".into());
    }
    if ContentHeader::FIXED_LEN + rewrite.properties.len() > limits.frame_size as usize {
        return Err("the properties do not fit in a frame".into());
    }
    if rewrite.body.as_ref().is_some_and(|body| body.len() as u64 > limits.message_size) {
        return Err("the body is larger than limits.message_size".into());
    }
    let mut method = Method::parse(method).map_err(|why| why.to_string())?;
    if let Some((exchange, routing_key)) = method.route_mut() {
        (*exchange, *routing_key) = (&rewrite.exchange, &rewrite.routing_key);
    }
    Ok(Box::new(Edit { method: method.to_vec(), properties: rewrite.properties, body: rewrite.body }))
}
