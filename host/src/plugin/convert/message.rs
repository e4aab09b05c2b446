//! A message on its way through the chain.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::frame::{ContentHeader, OVERHEAD, Properties};
use amqplug_core::policy::{MessageEvent, MessageVerdict, OwnedMessage, Rewrite};

use super::table::{self, MAX_FRAME};
use super::{owned, refusal, short_bytes, span, text};
use crate::plugin::bindings::lifecycle::MessageParts;
use crate::plugin::bindings::{Message, messages};
use crate::plugin::fault::Fault;

/// The message with the changes so far. Its parts are decoded once, and only if a plugin wants them.
pub struct PendingMessage<'a> {
    event: &'a MessageEvent<'a>,
    rewrite: Option<Box<Rewrite>>,
    metadata: Option<Box<messages::Metadata>>,
    /// The original body in one piece.
    body: Option<Cow<'a, [u8]>>,
    /// The present body, for all who copy the message.
    shared_body: OnceCell<Arc<Vec<u8>>>,
}

impl<'a> PendingMessage<'a> {
    #[inline]
    pub fn new(event: &'a MessageEvent<'a>) -> Self {
        Self { event, rewrite: None, metadata: None, body: None, shared_body: OnceCell::new() }
    }

    pub fn event(&self) -> &MessageEvent<'a> {
        self.event
    }

    pub fn to_owned(&self) -> OwnedMessage {
        let (exchange, routing_key, properties) = self.head();
        let body = self
            .shared_body
            .get_or_init(|| Arc::new(self.new_body().map_or_else(|| self.event.body.to_vec(), Vec::from)));
        OwnedMessage {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            properties: properties.into(),
            body: body.clone(),
        }
    }

    /// The exchange, the routing key and the properties.
    #[inline]
    pub fn head(&self) -> (&[u8], &[u8], &[u8]) {
        match &self.rewrite {
            Some(rewrite) => (&rewrite.exchange, &rewrite.routing_key, &rewrite.properties),
            None => (self.event.exchange, self.event.routing_key, self.event.properties),
        }
    }

    #[inline]
    fn new_body(&self) -> Option<&[u8]> {
        self.rewrite.as_ref()?.body.as_deref()
    }

    #[inline]
    pub fn prepare(&mut self, parts: MessageParts) {
        if parts.properties && self.metadata.is_none() {
            self.metadata = Some(Box::new(metadata(self.head().2)));
        }
        if parts.body && self.body.is_none() && self.new_body().is_none() {
            let mut pieces = self.event.body.pieces();
            self.body = Some(match (pieces.next(), pieces.next()) {
                (only, None) => Cow::Borrowed(only.unwrap_or_default()),
                _ => Cow::Owned(self.event.body.to_vec()),
            });
        }
    }

    /// How many bytes these parts have.
    #[inline]
    pub fn size_of(&self, parts: MessageParts) -> u64 {
        let body = self.new_body().map_or(self.event.size, |body| body.len() as u64);
        u64::from(parts.body) * body + u64::from(parts.properties) * self.head().2.len() as u64
    }

    /// Follows `prepare` with the same parts.
    #[inline]
    pub fn show<T>(&self, parts: MessageParts, to: impl FnOnce(Message) -> T) -> T {
        let (exchange, routing_key, _) = self.head();
        to(Message {
            client: self.event.client.id,
            channel: self.event.channel,
            exchange: &text(exchange),
            routing_key: &text(routing_key),
            size: self.new_body().map_or(self.event.size, |body| body.len() as u64),
            metadata: self.metadata.as_deref().filter(|_| parts.properties),
            body: self.new_body().or(self.body.as_deref()).filter(|_| parts.body),
        })
    }

    pub fn check(&self, verdict: &mut messages::MessageVerdict) -> Result<MessageVerdict, Fault> {
        Ok(match verdict {
            messages::MessageVerdict::Forward => MessageVerdict::Forward,
            messages::MessageVerdict::Hold(millis) => {
                MessageVerdict::Amend { rewrite: None, hold: span(*millis), mark: None }
            }
            messages::MessageVerdict::Change(change) => {
                MessageVerdict::Amend { rewrite: Some(self.rewritten(change)?), hold: Duration::ZERO, mark: None }
            }
            messages::MessageVerdict::Reject(rejection) => {
                MessageVerdict::Reject { reply: refusal(&rejection.reply)?, requeue: rejection.requeue }
            }
        })
    }

    fn rewritten(&self, change: &mut messages::Change) -> Result<Box<Rewrite>, Fault> {
        let (exchange, routing_key, properties) = self.head();
        let route = |what, new: &Option<String>, old: &[u8]| match new {
            Some(new) => short_bytes(what, new, Some(old)).map(Vec::from),
            None => Ok(old.into()),
        };
        Ok(Box::new(Rewrite {
            exchange: route("the exchange", &change.exchange, exchange)?,
            routing_key: route("the routing key", &change.routing_key, routing_key)?,
            properties: changed_properties(properties, change)?,
            body: change.body.take(),
        }))
    }

    pub fn apply(&mut self, mut rewrite: Box<Rewrite>) {
        if rewrite.body.is_none() {
            rewrite.body = self.rewrite.take().and_then(|earlier| earlier.body);
        }
        (self.rewrite, self.metadata, self.shared_body) = (Some(rewrite), None, OnceCell::new());
    }

    #[inline]
    pub fn into_rewrite(self) -> Option<Box<Rewrite>> {
        self.rewrite
    }
}

pub fn metadata(checked: &[u8]) -> messages::Metadata {
    let wire = Properties::parse(checked).unwrap_or_default();
    let properties = messages::Properties {
        content_type: wire.content_type.map(owned),
        content_encoding: wire.content_encoding.map(owned),
        delivery_mode: wire.delivery_mode,
        priority: wire.priority,
        correlation_id: wire.correlation_id.map(owned),
        reply_to: wire.reply_to.map(owned),
        expiration: wire.expiration.map(owned),
        message_id: wire.message_id.map(owned),
        timestamp: wire.timestamp,
        kind: wire.kind.map(owned),
        user_id: wire.user_id.map(owned),
        app_id: wire.app_id.map(owned),
    };
    messages::Metadata { properties, headers: table::fields(wire.headers.unwrap_or_default()) }
}

pub fn changed_properties(original: &[u8], change: &messages::Change) -> Result<Vec<u8>, Fault> {
    let edits_headers = !change.set_headers.is_empty() || !change.remove_headers.is_empty();
    if change.properties.is_none() && !edits_headers {
        return Ok(original.into());
    }
    let simple =
        change.properties.is_none().then(|| table::header_edit(&change.set_headers, change.remove_headers.clone()));
    let changed = match simple.flatten() {
        Some(edit) => {
            let mut spliced = Vec::with_capacity(original.len() + table::USUAL_EDIT);
            edit.apply(original, &mut spliced);
            spliced
        }
        None => rebuilt_properties(original, change, edits_headers)?,
    };
    if changed.len() > original.len().max(MAX_FRAME - OVERHEAD - ContentHeader::FIXED_LEN) {
        return Err(Fault::invalid("the properties are too large for one frame"));
    }
    Ok(changed)
}

fn rebuilt_properties(original: &[u8], change: &messages::Change, edits_headers: bool) -> Result<Vec<u8>, Fault> {
    let mut wire = Properties::parse(original).map_err(Fault::invalid)?;
    if let Some(new) = &change.properties {
        macro_rules! strings {
            ($($name:ident),*) => {$(
                let what = concat!("the property ", stringify!($name));
                wire.$name = new.$name.as_deref().map(|value| short_bytes(what, value, wire.$name)).transpose()?;
            )*};
        }
        strings!(
            content_type,
            content_encoding,
            correlation_id,
            reply_to,
            expiration,
            message_id,
            kind,
            user_id,
            app_id
        );
        (wire.delivery_mode, wire.priority, wire.timestamp) = (new.delivery_mode, new.priority, new.timestamp);
    }
    let headers;
    if edits_headers && (wire.headers.is_some() || !change.set_headers.is_empty()) {
        headers = table::edit(wire.headers.unwrap_or_default(), &change.set_headers, &change.remove_headers)?;
        wire.headers = Some(headers.table());
    }
    Ok(wire.to_vec())
}
