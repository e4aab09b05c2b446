//! `auth.admit_in_outage`: answers in the broker's place while there is none, and has the work done later.

use crate::channel::env::Env;
use crate::channel::request::Request;
use crate::channel::{Channel, Command, topology};
use crate::frame::{Method, flag};
use crate::policy::ChannelMode;

/// Nothing is under way at a broker, and the client awaits no answer that this one would overtake.
fn may_answer(channel: &Channel, env: &Env) -> bool {
    env.session.is_answered_locally(env.cx)
        && channel.closing.is_open()
        && channel.placement.lanes().next().is_none()
        && channel.backlog.is_answered()
}

/// What is remembered of a request that the broker has granted. None if its answer says more than that.
fn form<'a>(request: Method, env: &'a Env) -> Option<(&'a str, &'a str, Vec<u8>)> {
    let is_plain = match request {
        Method::QueueDeclare { queue, flags, .. } => {
            !queue.is_empty() && flags & (flag::PASSIVE | flag::QUEUE_EXCLUSIVE) == 0
        }
        Method::ExchangeDeclare { .. } | Method::QueueBind { .. } | Method::ExchangeBind { .. } => true,
        _ => false,
    };
    is_plain.then(|| (&*env.pool.login().group, env.session.info().broker_user(), request.to_vec()))
}

pub fn note_granted(request: Method, env: &Env) {
    if !env.cx.settings.auth.admit_in_outage.is_zero()
        && let Some(form) = form(request, env)
    {
        env.cx.shared.granted.learn(env.session.info().broker_vhost(), form, true);
    }
}

/// Returns the request if it is still to be made.
pub fn answer(channel: &mut Channel, request: Request, env: &mut Env) -> Option<Request> {
    if !may_answer(channel, env) {
        return Some(request);
    }
    let mut request = if request.is_filtered() { request } else { channel.filter_request(request, env)? };
    if !request.is_filtered() {
        return Some(request);
    }
    let method = request.method().filter(|_| !channel.closing.is_released())?;
    let was_granted =
        form(method, env).is_some_and(|form| env.cx.shared.granted.get(env.session.info().broker_vhost(), form));
    // A new lane gets the channel's settings by itself, but for all that waits.
    let is_setting = channel.consumers.is_empty() && !channel.backlog.has_publishes();
    let answer = match method {
        Method::QueueDeclare { queue, .. } if was_granted => {
            channel.last_queue = Some(queue.into());
            Method::QueueDeclareOk { queue, messages: 0, consumers: 0 }
        }
        Method::ExchangeDeclare { .. } if was_granted => Method::ExchangeDeclareOk {},
        Method::QueueBind { .. } if was_granted => Method::QueueBindOk {},
        Method::ExchangeBind { .. } if was_granted => Method::ExchangeBindOk {},
        Method::ConfirmSelect { .. } if is_setting && !channel.is_transactional() => {
            channel.publishes.select(ChannelMode::Confirm);
            Method::ConfirmSelectOk {}
        }
        Method::BasicQos { prefetch, flags, .. } if is_setting => {
            channel.consumers.qos_mut().apply(prefetch, flags & flag::QOS_GLOBAL != 0);
            Method::BasicQosOk {}
        }
        _ => {
            let due = env.cx.after(env.cx.limits().close_wait);
            env.session.recovery_mut().into_iter().for_each(|recovery| recovery.owe_answer_by(due, false));
            env.session.review_at(due, env.cx);
            return Some(request);
        }
    };
    if was_granted {
        // The replay makes it before any channel publishes.
        topology::record(method, answer, env);
    }
    if request.wants_answer() {
        channel.send(&answer, env);
    }
    request.mark_answered();
    was_granted.then_some(request)
}

/// For a channel that its client closes. True if it is kept without its number, so that close-ok can go at once.
pub fn keep(channel: &mut Channel, env: &mut Env) -> bool {
    let awaits_broker = channel.publishes.mode() != ChannelMode::Plain && channel.backlog.has_publishes();
    if !may_answer(channel, env) || channel.backlog.is_empty() || awaits_broker || !channel.consumers.is_empty() {
        return false;
    }
    let info = env.session.info();
    channel.turn =
        Some(Box::new(env.cx.shared.join_line((&env.pool.login().group, info.broker_vhost(), info.broker_user()))));
    channel.closing.close_by_proxy(None);
    channel.backlog.push_back(Command::Release, env.session.usage_mut());
    env.session.channels_mut().keep(channel.number);
    true
}

/// True while a kept channel has to wait for those that were closed before it.
#[inline]
pub fn awaits_turn(channel: &mut Channel, env: &mut Env) -> bool {
    let Some(turn) = &mut channel.turn else { return false };
    env.session.recovery().is_some_and(|recovery| recovery.is_rebuilding())
        || turn.wait(env.cx.now).map(|until| env.wake_at(until)).is_some()
}
