//! Checks each frame from a client. Whatever would make a broker close the connection stops here.

use super::channels::Env;
use super::{Client, Stream, restore};
use crate::channel::handlers::{publish, stand_in};
use crate::channel::{Channel, Command, Pin, Request, Subject, check_body_size, check_properties};
use crate::close_reason::{Checked, CloseReason};
use crate::frame::{Frame, Kind, Method, MethodId, Parsed, code};
use crate::id::{ChannelId, Task};
use crate::memory::Growth;
use crate::message::{Assembly, Content};
use crate::names::Way;
use crate::policy::{ChannelState, CloseOrigin, CloseVerdict, Direction, Reply};
use crate::rabbitmq::errors;
use crate::session::{Phase, Session};

/// What a frame leaves for a channel to run.
pub enum Input<'a> {
    Nothing,
    /// A whole message in the bytes just read.
    Publish(ChannelId, Content<'a>),
    /// A message whose last frame has come.
    Assembled(ChannelId, Box<Assembly>),
    Command(ChannelId, Command),
}

/// Takes the first frame or message off `bytes`. None if that is not whole.
#[inline(always)]
pub fn receive<'a>(client: &mut Client, bytes: &mut &'a [u8], env: &mut Env) -> Option<Input<'a>> {
    if client.stream != Stream::Readable || client.session.phase() == Phase::Done {
        *bytes = &[];
        return Some(Input::Nothing);
    }
    // Brokers allow a payload of frame_max, which some libraries send.
    let input = match Frame::parse(bytes, client.session.socket().frame_max()) {
        Ok(Parsed::Missing(_)) => return None,
        Ok(Parsed::Frame(frame, rest)) => {
            *bytes = rest;
            route(client, frame, bytes, env)
        }
        Err(why) => {
            client.stream = Stream::Garbled;
            Err(CloseReason::general(code::FRAME_ERROR, why))
        }
    };
    Some(input.unwrap_or_else(|reason| {
        client.close(&reason, env);
        Input::Nothing
    }))
}

#[inline(always)]
fn route<'a>(client: &mut Client, frame: Frame<'a>, rest: &mut &'a [u8], env: &mut Env) -> Checked<Input<'a>> {
    if frame.channel == 0 {
        return connection_frame(client, frame, env).map(|()| Input::Nothing);
    }
    if !client.session.phase().has_live_channels() {
        return Ok(Input::Nothing);
    }
    match (frame.kind, client.session.channels().get(frame.channel)) {
        (Kind::Heartbeat, _) => Err(errors::heartbeat_on_channel()),
        (_, Some(id)) if env.channels[id].publishes().arriving().is_some() => content_frame(client, id, frame, env),
        (Kind::Method, Some(id)) if MethodId::of(frame.payload) == MethodId::BASIC_PUBLISH => {
            errors::check_publish(frame.payload)?;
            let Some((content, after)) = Content::following(frame, rest, client.session.socket().frame_max()) else {
                env.channels[id].start_message(frame.payload, client.session.usage_mut());
                return Ok(Input::Nothing);
            };
            check_properties(content.properties, env.cx.limits())?;
            if let Err(reason) = check_body_size(content.size, env.cx.limits()) {
                client.with_channel(id, env, |channel, env| publish::refuse(channel, reason, env));
            }
            *rest = after;
            Ok(Input::Publish(id, content))
        }
        (Kind::Method, id) => channel_method(client, id, frame, env),
        _ => Err(errors::expected_method_frame()),
    }
}

fn content_frame(client: &mut Client, id: ChannelId, frame: Frame, env: &mut Env) -> Checked<Input<'static>> {
    if env.channels[id].publishes().is_interrupted_by(frame) {
        env.channels[id].drop_unfinished_message(client.session.usage_mut());
        return channel_method(client, Some(id), frame, env);
    }
    let whole = client.with_channel(id, env, |channel, env| publish::assemble(channel, frame, env))?;
    Ok(whole.map_or(Input::Nothing, |assembly| Input::Assembled(id, assembly)))
}

#[inline]
fn parse<'a>(session: &Session, frame: Frame<'a>, env: &mut Env) -> Checked<Method<'a>> {
    let method = errors::parse_method(frame.payload, env.cx.limits().table_depth)?;
    session.tap(frame.channel, Direction::ToBroker, frame.payload, None, env.cx);
    Ok(method)
}

fn connection_frame(client: &mut Client, frame: Frame, env: &mut Env) -> Checked {
    match frame.kind {
        Kind::Heartbeat => return Ok(()),
        Kind::Method => {}
        _ => return Err(CloseReason::general(code::UNEXPECTED_FRAME, "content on channel 0")),
    }
    let phase = client.session.phase();
    match parse(&client.session, frame, env)? {
        Method::ConnectionClose { .. } if phase.is_open() => {
            if client.session.is_answered_locally(env.cx) {
                client.with_each_channel(env, |channel, env| _ = stand_in::keep(channel, env));
            }
            restore::note_ending(&mut client.session, None, env);
            client.enter(Phase::ClosedByClient, env);
        }
        Method::ConnectionClose { .. } if phase.owes_close_ok() => client.send_close_ok(env),
        Method::ConnectionCloseOk {} if phase.owes_close_ok() => client.enter(Phase::Done, env),
        // The broker knows neither the client's own login nor its secrets.
        Method::UpdateSecret { .. } if phase.is_open() && client.session.info().has_other_login() => {
            client.session.send(0, &Method::UpdateSecretOk {}, env.cx);
        }
        Method::UpdateSecret { secret, reason } if phase.is_open() => {
            client.session.start_secret().update(secret, reason)?;
            client.pin_all_channels(env);
            client.send_secret(env);
        }
        method if phase.is_open() => return Err(errors::unexpected_on_connection(method.id())),
        _ => {}
    }
    Ok(())
}

fn channel_method(client: &mut Client, id: Option<ChannelId>, frame: Frame, env: &mut Env) -> Checked<Input<'static>> {
    let method = parse(&client.session, frame, env)?;
    if let Some(id) = id
        && let Some(settlement) = env.channels[id].deliveries().settlement(method)
    {
        return Ok(Input::Command(id, Command::Settle(settlement, None)));
    }
    match (method, id) {
        _ if !client.session.is_open() => {}
        // Newer brokers invite it as the answer to their basic.cancel, and it may cross a close.
        (Method::BasicCancelOk { .. }, _) => {}
        (Method::ChannelOpen { .. }, _) => open_channel(client, id, frame, env)?,
        (Method::ChannelClose { code, text, .. }, _) => {
            close_channel(client, id, frame, &Reply::new(code, String::from_utf8_lossy(text)), env)?;
        }
        (_, None) => return Err(errors::channel_not_open(method.id())),
        (Method::ChannelCloseOk {}, Some(id)) if env.channels[id].closing().awaits_close_ok() => {
            env.channels[id].subject(&client.session).show_method(Direction::ToBroker, frame.payload, env.cx);
            client.remove_channel(id, env);
        }
        (_, Some(id)) if !env.channels[id].closing().is_open() => {}
        (_, Some(id)) => {
            errors::check_request(method)?;
            let mapped =
                match client.session.info().translator(Way::ToBroker).map(|names| names.method(method)).transpose() {
                    Ok(mapped) => mapped,
                    Err(why) => {
                        let reason = CloseReason::error(code::PRECONDITION_FAILED, method.id(), why);
                        client.with_channel(id, env, |channel, env| channel.close(reason, CloseOrigin::Plugin, env));
                        return Ok(Input::Nothing);
                    }
                };
            let method = match &mapped {
                Some(payload) => errors::parse_method(payload, env.cx.limits().table_depth)?,
                None => method,
            };
            if method.id() == MethodId::BASIC_CANCEL && client.session.is_held() {
                restore::note_ending(&mut client.session, Some(id), env);
                env.cx.schedule(Task::Channel(id));
            }
            return Ok(Input::Command(id, Command::Request(Request::new(method))));
        }
    }
    Ok(Input::Nothing)
}

/// It is answered here, and gets a lane at its first use.
fn open_channel(client: &mut Client, existing: Option<ChannelId>, frame: Frame, env: &mut Env) -> Checked {
    if let Some(id) = existing {
        if !env.channels[id].closing().may_reopen() {
            return Err(errors::channel_already_open());
        }
        client.remove_channel(id, env);
    }
    let session = &mut client.session;
    Subject::unopened(session, frame.channel).filter_method(Direction::ToBroker, frame.payload, env.cx)?;
    let pool = session.membership().pool().filter(|_| !session.channels().is_full());
    let pool = pool.ok_or_else(|| errors::too_many_channels(session.channels().max()))?;
    if !env.cx.has_memory_for(Growth::at(session.channels().len())) {
        return Err(errors::out_of_memory(MethodId::CHANNEL_OPEN, "channel"));
    }
    let id = env.channels.insert(Channel::new(session.id(), pool, frame.channel));
    session.channels_mut().insert(frame.channel, id);
    env.cx.metrics().channels.inc();
    client.with_channel(id, env, |channel, env| {
        if env.session.is_pinned() {
            channel.add_pin(Pin::Connection, env);
        }
        channel.send(&Method::ChannelOpenOk { reserved: &[] }, env);
    });
    Ok(())
}

fn close_channel(client: &mut Client, id: Option<ChannelId>, frame: Frame, reply: &Reply, env: &mut Env) -> Checked {
    let (session, channel) = (&client.session, id.map(|id| &env.channels[id]));
    let subject = channel.map_or(Subject::unopened(session, frame.channel), |it| it.subject(session));
    let state = match channel {
        Some(channel) => channel.state(),
        None if session.channels().was_ever_open(frame.channel) => ChannelState::Closed,
        None => ChannelState::NeverOpened,
    };
    subject.show_method(Direction::ToBroker, frame.payload, env.cx);
    if channel.is_some_and(|channel| !channel.closing().is_closed_by_client()) {
        subject.show_close(CloseOrigin::Client, state, reply, env.cx);
    } else {
        let has_room = channel.is_none_or(|channel| channel.closing().has_room_for_close());
        match subject.filter_stray_close(state, reply, env.cx) {
            CloseVerdict::Answer if has_room => {}
            CloseVerdict::Suppress => return Ok(()),
            CloseVerdict::Answer | CloseVerdict::Forward => {
                return Err(errors::channel_not_open(MethodId::CHANNEL_CLOSE));
            }
        }
    }
    let id = id.filter(|&id| !client.with_channel(id, env, stand_in::keep));
    restore::note_ending(&mut client.session, id, env);
    match id {
        Some(id) => client.with_channel(id, env, Channel::close_by_client),
        None => client.session.send(frame.channel, &Method::ChannelCloseOk {}, env.cx),
    }
    Ok(())
}
