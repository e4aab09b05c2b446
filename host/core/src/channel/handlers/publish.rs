//! Publishes on their way to the broker, and their confirms and returns on the way back.

use std::time::Duration;

use super::measure;
use crate::buffer;
use crate::channel::env::Env;
use crate::channel::filter::Verdict;
use crate::channel::pin::Pin;
use crate::channel::placement::{NoLane, Placement, require_fit};
use crate::channel::publishes::{check_body_size, check_properties};
use crate::channel::{Channel, Command};
use crate::close_reason::{Checked, CloseReason};
use crate::frame::{Frame, Kind, MethodId, Properties, Publish, code, flag};
use crate::id::{LaneId, Time};
use crate::message::{Assembly, Content, Edit};
use crate::policy::{CloseOrigin, Direction, Filtering, Mark, Outcome, Resumed};

/// Takes the next frame of the publish that is arriving, and returns that once it is whole.
pub fn assemble(channel: &mut Channel, frame: Frame, env: &mut Env) -> Checked<Option<Box<Assembly>>> {
    let Some(mut assembly) = channel.publishes.take_arriving(env.session.usage_mut()) else { return Ok(None) };
    assembly.take(frame).map_err(|why| CloseReason::error(code::UNEXPECTED_FRAME, MethodId::BASIC_PUBLISH, why))?;
    if frame.kind == Kind::Header {
        let content = assembly.content();
        check_properties(content.properties, env.cx.limits())?;
        check_body_size(content.size, env.cx.limits()).unwrap_or_else(|reason| refuse(channel, reason, env));
        if !channel.closing.is_open() {
            assembly.discard();
        }
    }
    if assembly.is_whole() {
        return Ok((!assembly.is_discarded()).then_some(assembly));
    }
    channel.publishes.keep_arriving(assembly, env.session.usage_mut(), env.cx.limits()).map(|()| None)
}

pub fn refuse(channel: &mut Channel, reason: Box<CloseReason>, env: &mut Env) {
    if channel.closing.is_open() {
        channel.close(reason, CloseOrigin::Broker, env);
    }
}

/// None if a plugin has closed the channel over it.
#[inline(always)]
pub fn filter(
    channel: &mut Channel,
    publish: Publish,
    content: &Content,
    resumed: Resumed,
    env: &mut Env,
) -> Option<Verdict> {
    if resumed.is_none() {
        channel.filter_or_close(Direction::ToBroker, content.method, env)?;
    }
    Some(channel.subject(env.session).filter_message(
        content,
        (publish.exchange, publish.routing_key),
        None,
        resumed,
        env.cx,
    ))
}

/// Returns the message if it has to wait.
#[inline(always)]
pub fn apply_verdict(
    channel: &mut Channel,
    verdict: Verdict,
    publish: Publish,
    content: Content,
    env: &mut Env,
) -> Option<Command> {
    match verdict {
        _ if channel.closing.is_released() => {}
        Verdict::Pass(None, Duration::ZERO, Filtering::Done(mark)) => {
            return forward(channel, publish, content, mark, env);
        }
        Verdict::Pass(edit, delay, filtering) => {
            let content = content.edited(edit.as_deref());
            match filtering {
                Filtering::Done(mark) if delay.is_zero() || env.cx.stopping => {
                    return forward(channel, Publish::parse(content.method).ok()?, content, mark, env);
                }
                Filtering::Done(_) => channel.pause_until(env.cx.now + delay, env),
                Filtering::Due(_) => env.wake(),
            }
            return Some(Command::Publish { message: content.into_owned(), filtering });
        }
        Verdict::Absorb => channel.publishes.absorb().into_iter().for_each(|ack| channel.send(&ack, env)),
        Verdict::Reject { reply, .. } => match channel.publishes.reject() {
            Some(nack) => channel.send(&nack, env),
            None => channel.fail(CloseReason::new(reply, MethodId::BASIC_PUBLISH), CloseOrigin::Plugin, env),
        },
    }
    None
}

/// The usual publish goes from the bytes just read to its link's output with one copy. Returns the
/// message if it has to wait.
#[inline(always)]
pub fn forward(
    channel: &mut Channel,
    publish: Publish,
    content: Content,
    mark: Option<Mark>,
    env: &mut Env,
) -> Option<Command> {
    if env.session.cutover().is_some() && waits_for_cutover(channel, content.properties, env) {
        return Some(Command::Publish { message: content.into_owned(), filtering: Filtering::Done(mark) });
    }
    let pin = Pin::for_publish(env.session.info(), publish, content.properties);
    if let Some(pin) = pin {
        channel.placement.add_pin(pin, env);
    }
    channel.placement.end_precaution_for_publishes(env);
    let Some(lane) = acquire_lane(channel, content.size, env) else {
        return Some(Command::Publish { message: content.into_owned(), filtering: Filtering::Done(mark) });
    };
    let (terms, is_resent) = (env.session.terms(env.cx), channel.publishes.is_resending());
    channel.publishes.note_sent(&content, &mut env.links[lane], terms, env.cx);
    if is_resent {
        env.cx.metrics().resent_publishes.inc();
    } else {
        env.session.count_messages(Direction::ToBroker, 1, content.size, env.cx);
        if env.cx.meter.is_on() {
            measure::published(channel, channel.publishes.last_number(), publish.exchange, content.size, env);
        }
        env.cx.watches.iter_mut().for_each(|watch| watch.note_publish(env.session.info(), publish));
    }
    env.session.note_reply_address(content.properties, env.cx);
    let renamed = env.session.renames().and_then(|journal| Edit::renaming(&content, |it| journal.broker_name(it)));
    let content = content.edited(renamed.as_ref());
    mark.into_iter().for_each(|mark| follow(channel, mark, publish, &content));
    require_fit(content.header_len(), MethodId::BASIC_PUBLISH, lane, env)?;

    // Only those who add to a congestion wait for it, not those who published there earlier.
    if env.links.send_publish(lane, content, pin.is_some() || is_resent, env.cx) {
        env.links.stall_if_full(lane, env.session, env.cx);
    }
    None
}

#[cold]
fn waits_for_cutover(channel: &Channel, properties: &[u8], env: &mut Env) -> bool {
    let is_request = || Properties::of_request(properties).is_some_and(|it| it.reply_to.is_some());
    if let Some(until) = paused_until(channel, is_request, env) {
        env.wake_at(until);
        return true;
    }
    channel.awaits_cutover(env.session)
}

/// By a cutover, which lets a transaction that has begun finish.
pub(super) fn paused_until(channel: &Channel, is_request: impl FnOnce() -> bool, env: &Env) -> Option<Time> {
    let until = env.session.cutover()?.pauses(env.session.is_consumer(), is_request, env.cx.now);
    until.filter(|_| !channel.outstanding().transaction)
}

#[cold]
fn follow(channel: &mut Channel, mark: Mark, publish: Publish, content: &Content) {
    let mandatory = (publish.flags & flag::PUBLISH_MANDATORY != 0).then_some(content);
    match channel.publishes.last_number() {
        Some(number) => channel.marks.get_or_insert_default().add_publish(number, mark, mandatory),
        None => mark.end(Outcome::Sent),
    }
}

/// Its client had close-ok for the kept channels before it sent this.
#[inline(always)]
pub(super) fn waits_behind_kept(channel: &Channel, env: &Env) -> bool {
    env.session.channels().has_kept() && !channel.is_kept()
}

#[inline(always)]
pub(super) fn waits_for_alarm(channel: &Channel, env: &Env) -> bool {
    env.pool.alarm().is_on() && channel.placement.pin().is_none()
}

#[inline(always)]
fn acquire_lane(channel: &mut Channel, size: u64, env: &mut Env) -> Option<LaneId> {
    if waits_behind_kept(channel, env) {
        return None;
    }
    if waits_for_alarm(channel, env) {
        env.pool.alarm_mut().wait(env.session, env.cx);
        return None;
    }
    let usable = channel.placement.usable_lane(channel.outstanding(), env);
    match usable.map_or_else(|| channel.place(Placement::acquire_lane, env), Ok) {
        // Small messages are bounded by not reading their client.
        Ok(lane) if size > buffer::LARGE as u64 && env.links.stall_if_full(lane, env.session, env.cx) => {
            env.session.flow_mut().stall_channel(env.id)
        }
        Ok(lane) => return Some(lane),
        Err(NoLane::Refused) => {}
        Err(_) => env.session.block_if_held(env.cx),
    }
    None
}

/// The broker's basic.ack or basic.nack.
#[inline]
pub fn confirm(channel: &mut Channel, lane: LaneId, tag: u64, flags: u8, ack: bool, env: &mut Env) {
    let Some(confirm) = channel.publishes.confirm(tag, flags, ack) else { return };
    let lane = &mut env.links[lane];
    lane.note_confirm(ack, env.cx.now);
    if !channel.publishes.awaits_confirms() {
        lane.pending_mut().note_all_confirmed();
        if lane.is_being_left() {
            env.wake();
        }
    }
    channel.marks.iter_mut().for_each(|marks| marks.note_confirm(&confirm, true));
    measure::confirmed(channel, &confirm, env);
    channel.send(&confirm, env);
    channel.publishes.check_size().unwrap_or_else(|reason| channel.fail(reason, CloseOrigin::Broker, env));
}

/// The broker's basic.return.
pub fn pass_return(channel: &mut Channel, content: Content, env: &mut Env) {
    channel.marks.iter_mut().for_each(|marks| marks.note_return(&content));
    if env.cx.meter.is_on() {
        measure::returned(&content, env);
    }
    if env.session.phase().takes_answers()
        && !channel.is_kept()
        && channel.filter_or_close(Direction::ToClient, content.method, env).is_some()
    {
        env.session.usage_mut().add_reply(content.size as usize + content.header_len() + content.method.len());
        env.session.send_content(channel.number, content, env.cx);
    }
}
