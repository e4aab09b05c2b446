//! Events about clients, channels and links.

use std::collections::HashSet;

use amqplug_core::frame::Table;
use amqplug_core::policy::*;

use super::{millis, owned, short, show_reply, span, table};
use crate::plugin::bindings::{channels, links, types};
use crate::plugin::fault::Fault;

pub fn client(client: &ClientInfo) -> types::Client {
    let address = client.peer.address;
    types::Client {
        id: client.id,
        user: client.user.to_string(),
        vhost: client.vhost.to_string(),
        address: address.map_or_else(|| "unix".into(), |address| address.ip().to_canonical().to_string()),
        port: address.map_or(0, |address| address.port()),
        tls: client.peer.tls,
        properties: table::fields(Table(&client.properties)),
    }
}

pub fn close_event(event: &CloseEvent) -> channels::CloseEvent {
    channels::CloseEvent {
        client: event.client.id,
        channel: event.channel,
        origin: match event.origin {
            CloseOrigin::Client => channels::CloseOrigin::Client,
            CloseOrigin::Broker => channels::CloseOrigin::Broker,
            CloseOrigin::ClientGone => channels::CloseOrigin::ClientGone,
            CloseOrigin::Plugin => channels::CloseOrigin::Plugin,
        },
        state: match event.state {
            ChannelState::Open => channels::ChannelState::Open,
            ChannelState::Closing => channels::ChannelState::Closing,
            ChannelState::Closed => channels::ChannelState::Closed,
            ChannelState::NeverOpened => channels::ChannelState::NeverOpened,
        },
        reply: show_reply(event.reply),
    }
}

pub fn cancel_event(event: &CancelEvent) -> channels::CancelEvent {
    let consumer = types::ConsumerRef { client: event.client.id, channel: event.channel, tag: owned(event.tag) };
    channels::CancelEvent { consumer, queue: owned(event.queue) }
}

fn cause(cause: &Cause) -> links::Cause {
    match cause {
        Cause::Closed(reply) => links::Cause::Closed(show_reply(reply)),
        Cause::Dropped(reason) => links::Cause::Dropped(reason.clone()),
        Cause::Silent => links::Cause::Silent,
        Cause::Drained => links::Cause::Drained,
    }
}

pub fn loss(loss: &Loss) -> links::Loss {
    let clients = loss.clients.iter().map(|exposure| {
        let Exposure { client, unconfirmed, awaiting_confirm, unacked, consumers, transactions, held } = *exposure;
        links::Exposure { client, unconfirmed, awaiting_confirm, unacked, consumers, transactions, held }
    });
    links::Loss {
        upstream: loss.upstream.into(),
        user: loss.user.into(),
        vhost: loss.vhost.into(),
        cause: cause(loss.cause),
        clients: clients.collect(),
    }
}

/// Clients that the loss did not touch are left out.
pub fn recovery(loss: &Loss, plan: &links::Recovery) -> Result<RecoveryPlan, Fault> {
    let mut affected: HashSet<_> = loss.clients.iter().map(|exposure| exposure.client).collect();
    Ok(RecoveryPlan {
        hold: plan.hold.iter().copied().filter(|client| affected.remove(client)).collect(),
        give_up_after: span(plan.give_up_after),
        dial: dial_plan(&plan.dial)?,
    })
}

pub fn dial_plan(plan: &links::DialPlan) -> Result<DialPlan, Fault> {
    let prefer = plan.prefer.as_deref().map(|upstream| short("the preferred upstream", upstream)).transpose()?;
    Ok(DialPlan { after: span(plan.after), prefer: prefer.map(String::from) })
}

pub fn dial_failure(failure: &DialFailure) -> links::DialFailure {
    links::DialFailure {
        upstream: failure.upstream.into(),
        candidates: failure.candidates.iter().map(|&upstream| upstream.into()).collect(),
        user: failure.user.map(String::from),
        vhost: failure.vhost.map(String::from),
        cause: cause(failure.cause),
        attempt: failure.attempt,
        held: failure.held,
    }
}

pub fn restoration(restoration: &Restoration) -> links::Restoration {
    links::Restoration {
        client: restoration.client.id,
        pause: millis(restoration.pause),
        consumers: restoration.consumers,
        consumers_lost: restoration.consumers_lost,
    }
}
