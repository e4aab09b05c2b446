//! What a call into a plugin is about.

use std::sync::Arc;

use amqplug_core::policy::{ChannelMode, ClientInfo, MessageEvent, MethodEvent, OwnedMessage};

use super::convert::PendingMessage;
use super::effects::Progress;
use super::stats::Event;

#[derive(Clone, Copy)]
pub struct CallContext<'a> {
    pub event: Event,
    pub client: Option<&'a Arc<ClientInfo>>,
    pub subject: Subject<'a>,
    /// Present if the event has been deferred before.
    pub progress: Option<&'a Progress>,
    /// The bytes of a message that are copied into the guest.
    pub given: u64,
    /// Details for the log.
    pub about: &'a dyn Fn() -> String,
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Other,
    Method(&'a MethodEvent<'a>),
    Message(&'a PendingMessage<'a>),
    /// A settlement, an outcome or a result, with the message that the host has for it.
    Kept {
        channel: u16,
        message: Option<&'a OwnedMessage>,
    },
}

impl<'a> CallContext<'a> {
    #[inline]
    pub fn new(event: Event, client: Option<&'a Arc<ClientInfo>>) -> Self {
        Self { event, client, subject: Subject::Other, progress: None, given: 0, about: &String::new }
    }

    #[inline]
    pub fn about(self, about: &'a dyn Fn() -> String) -> Self {
        Self { about, ..self }
    }

    /// The client, if the event is one of its methods or messages.
    #[inline]
    pub fn traffic_client(&self) -> Option<u64> {
        let is_traffic = matches!(self.event, Event::Method | Event::Publish | Event::Delivery | Event::Settlement);
        self.client.filter(|_| is_traffic).map(|client| client.id)
    }

    pub fn delivery(&self) -> Option<&MessageEvent<'_>> {
        let Subject::Message(pending) = self.subject else { return None };
        Some(pending.event()).filter(|event| event.delivery.is_some())
    }

    #[inline]
    pub fn channel_mode(&self) -> ChannelMode {
        if let Subject::Message(pending) = self.subject { pending.event().mode } else { ChannelMode::Plain }
    }

    pub fn channel(&self) -> u16 {
        match self.subject {
            Subject::Other => 0,
            Subject::Method(event) => event.channel,
            Subject::Message(pending) => pending.event().channel,
            Subject::Kept { channel, .. } => channel,
        }
    }

    pub fn message(&self) -> Option<OwnedMessage> {
        match self.subject {
            Subject::Message(pending) => Some(pending.to_owned()),
            Subject::Kept { message, .. } => message.cloned(),
            Subject::Other | Subject::Method(_) => None,
        }
    }

    pub fn message_size(&self) -> u64 {
        let Subject::Message(pending) = self.subject else { return 0 };
        pending.size_of(super::bindings::lifecycle::MessageParts { properties: true, body: true })
    }

    pub fn describe(&self) -> String {
        let client = self.client.map(|client| format!("of client {} (user {:?})", client.id, client.user));
        let parts = [self.event.name().into(), (self.about)(), client.unwrap_or_default()];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    }
}
