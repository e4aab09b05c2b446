//! Every method of AMQP 0-9-1 and RabbitMQ's extensions, as borrowed views.

use std::fmt;

use bytes::BufMut;

use super::table::Table;
use super::wire::{Malformed, Reader, is_broker_utf8, put_long, put_short};

/// Class and method numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MethodId(pub u16, pub u16);

impl MethodId {
    pub const CONNECTION_CLASS: u16 = 10;

    /// 0/0 for a payload too short to have one.
    #[inline(always)]
    pub fn of(payload: &[u8]) -> Self {
        match *payload {
            [a, b, c, d, ..] => Self(u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])),
            _ => Self(0, 0),
        }
    }

    /// The broker's answer, if this is a request that a client can make on an open channel.
    pub fn answer(self) -> Option<Self> {
        match self {
            Self::EXCHANGE_UNBIND => Some(Self::EXCHANGE_UNBIND_OK),
            Self(20, 20)
            | Self(30 | 85, 10)
            | Self(40 | 90, 10 | 20 | 30)
            | Self(50, 10 | 20 | 30 | 40 | 50)
            | Self(60, 10 | 20 | 30 | 70 | 110) => Some(Self(self.0, self.1 + 1)),
            _ => None,
        }
    }
}

impl fmt::Display for MethodId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "{}/{}", self.0, self.1),
        }
    }
}

/// The bits of each method's `flags` octet.
pub mod flag {
    /// exchange.declare and queue.declare.
    pub const PASSIVE: u8 = 1;
    pub const DURABLE: u8 = 2;
    pub const EXCHANGE_AUTO_DELETE: u8 = 4;
    pub const EXCHANGE_INTERNAL: u8 = 8;
    pub const QUEUE_EXCLUSIVE: u8 = 4;
    pub const QUEUE_AUTO_DELETE: u8 = 8;
    /// exchange.delete and queue.delete.
    pub const IF_UNUSED: u8 = 1;
    pub const QUEUE_IF_EMPTY: u8 = 2;
    pub const QOS_GLOBAL: u8 = 1;
    pub const CONSUME_NO_ACK: u8 = 2;
    pub const CONSUME_EXCLUSIVE: u8 = 4;
    pub const CANCEL_NO_WAIT: u8 = 1;
    pub const GET_NO_ACK: u8 = 1;
    pub const PUBLISH_MANDATORY: u8 = 1;
    pub const PUBLISH_IMMEDIATE: u8 = 2;
    /// basic.deliver and basic.get-ok.
    pub const REDELIVERED: u8 = 1;
    /// basic.ack and basic.nack.
    pub const MULTIPLE: u8 = 1;
    pub const NACK_REQUEUE: u8 = 2;
    /// basic.reject and basic.recover.
    pub const REQUEUE: u8 = 1;
    pub const FLOW_ACTIVE: u8 = 1;
}

/// An argument, for display.
#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    Number(u64),
    Text(&'a [u8]),
    Table(Table<'a>),
    Secret,
}

/// What each kind of argument is in Rust and on the wire. A `name` is a short string that the
/// broker wants in UTF-8.
macro_rules! argument {
    (type $lt:lifetime table) => { Table<$lt> };
    (type $lt:lifetime u8) => { u8 };
    (type $lt:lifetime u16) => { u16 };
    (type $lt:lifetime u32) => { u32 };
    (type $lt:lifetime u64) => { u64 };
    (type $lt:lifetime $text:ident) => { &$lt [u8] };
    (read $reader:ident table) => { Table($reader.long()?) };
    (read $reader:ident name) => { $reader.short()? };
    (read $reader:ident secret) => { $reader.long()? };
    (read $reader:ident $kind:ident) => { $reader.$kind()? };
    (write $out:ident $value:ident table) => { put_long($out, $value.0) };
    (write $out:ident $value:ident name) => { put_short($out, $value) };
    (write $out:ident $value:ident short) => { put_short($out, $value) };
    (write $out:ident $value:ident long) => { put_long($out, $value) };
    (write $out:ident $value:ident secret) => { put_long($out, $value) };
    (write $out:ident $value:ident $number:ident) => { $out.put_slice(&$value.to_be_bytes()) };
    (check $depth:ident $value:ident table) => { $value.check($depth)? };
    (check $depth:ident $value:ident name) => { if !is_broker_utf8($value) { return Err(Malformed::NotUtf8) } };
    (check $depth:ident $value:ident $other:ident) => { let _ = $value; };
    (show $value:ident table) => { Argument::Table($value) };
    (show $value:ident name) => { Argument::Text($value) };
    (show $value:ident short) => { Argument::Text($value) };
    (show $value:ident long) => { Argument::Text($value) };
    (show $value:ident secret) => {{ let _ = $value; Argument::Secret }};
    (show $value:ident $number:ident) => { Argument::Number($value.into()) };
}

macro_rules! methods {
    ($($class:literal $method:literal $text:literal $id:ident $variant:ident { $($field:ident: $kind:ident),* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method<'a> {
            $($variant { $($field: argument!(type 'a $kind)),* },)*
        }

        impl MethodId {
            $(pub const $id: Self = Self($class, $method);)*

            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$id => Some($text),)*
                    _ => None,
                }
            }
        }

        impl<'a> Method<'a> {
            /// Reads a method frame's payload. Its tables and names are left for `check`.
            pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
                let mut reader = Reader(payload);
                let method = match MethodId(reader.u16()?, reader.u16()?) {
                    $(MethodId::$id => Self::$variant { $($field: argument!(read reader $kind)),* },)*
                    MethodId(class, method) => return Err(Malformed::UnknownMethod(class, method)),
                };
                reader.finish().map(|()| method)
            }

            pub fn check(&self, depth: u32) -> Result<(), Malformed> {
                match *self {
                    $(Self::$variant { $($field),* } => { $(argument!(check depth $field $kind);)* })*
                }
                Ok(())
            }

            pub fn id(&self) -> MethodId {
                match self {
                    $(Self::$variant { .. } => MethodId::$id,)*
                }
            }

            /// Writes the payload. Short strings are cut to 255 bytes.
            pub fn encode(&self, out: &mut impl BufMut) {
                match *self {
                    $(Self::$variant { $($field),* } => {
                        out.put_u32($class << 16 | $method);
                        $(argument!(write out $field $kind);)*
                    })*
                }
            }

            pub fn arguments(&self) -> Vec<(&'static str, Argument<'a>)> {
                match *self {
                    $(Self::$variant { $($field),* } => vec![$((stringify!($field), argument!(show $field $kind))),*],)*
                }
            }
        }
    };
}

methods! {
    10 10 "connection.start" CONNECTION_START ConnectionStart
        { major: u8, minor: u8, properties: table, mechanisms: long, locales: long }
    10 11 "connection.start-ok" CONNECTION_START_OK ConnectionStartOk
        { properties: table, mechanism: short, response: secret, locale: short }
    10 20 "connection.secure" CONNECTION_SECURE ConnectionSecure { challenge: secret }
    10 21 "connection.secure-ok" CONNECTION_SECURE_OK ConnectionSecureOk { response: secret }
    10 30 "connection.tune" CONNECTION_TUNE ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 31 "connection.tune-ok" CONNECTION_TUNE_OK ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 }
    10 40 "connection.open" CONNECTION_OPEN ConnectionOpen { vhost: name, reserved: short, flags: u8 }
    10 41 "connection.open-ok" CONNECTION_OPEN_OK ConnectionOpenOk { reserved: short }
    10 50 "connection.close" CONNECTION_CLOSE ConnectionClose { code: u16, text: short, class: u16, method: u16 }
    10 51 "connection.close-ok" CONNECTION_CLOSE_OK ConnectionCloseOk {}
    10 60 "connection.blocked" CONNECTION_BLOCKED ConnectionBlocked { reason: short }
    10 61 "connection.unblocked" CONNECTION_UNBLOCKED ConnectionUnblocked {}
    10 70 "connection.update-secret" UPDATE_SECRET UpdateSecret { secret: secret, reason: name }
    10 71 "connection.update-secret-ok" UPDATE_SECRET_OK UpdateSecretOk {}
    20 10 "channel.open" CHANNEL_OPEN ChannelOpen { reserved: short }
    20 11 "channel.open-ok" CHANNEL_OPEN_OK ChannelOpenOk { reserved: long }
    20 20 "channel.flow" CHANNEL_FLOW ChannelFlow { flags: u8 }
    20 21 "channel.flow-ok" CHANNEL_FLOW_OK ChannelFlowOk { flags: u8 }
    20 40 "channel.close" CHANNEL_CLOSE ChannelClose { code: u16, text: name, class: u16, method: u16 }
    20 41 "channel.close-ok" CHANNEL_CLOSE_OK ChannelCloseOk {}
    30 10 "access.request" ACCESS_REQUEST AccessRequest { realm: name, flags: u8 }
    30 11 "access.request-ok" ACCESS_REQUEST_OK AccessRequestOk { ticket: u16 }
    40 10 "exchange.declare" EXCHANGE_DECLARE ExchangeDeclare
        { ticket: u16, exchange: name, kind: name, flags: u8, arguments: table }
    40 11 "exchange.declare-ok" EXCHANGE_DECLARE_OK ExchangeDeclareOk {}
    40 20 "exchange.delete" EXCHANGE_DELETE ExchangeDelete { ticket: u16, exchange: name, flags: u8 }
    40 21 "exchange.delete-ok" EXCHANGE_DELETE_OK ExchangeDeleteOk {}
    40 30 "exchange.bind" EXCHANGE_BIND ExchangeBind
        { ticket: u16, destination: name, source: name, routing_key: name, flags: u8, arguments: table }
    40 31 "exchange.bind-ok" EXCHANGE_BIND_OK ExchangeBindOk {}
    40 40 "exchange.unbind" EXCHANGE_UNBIND ExchangeUnbind
        { ticket: u16, destination: name, source: name, routing_key: name, flags: u8, arguments: table }
    40 51 "exchange.unbind-ok" EXCHANGE_UNBIND_OK ExchangeUnbindOk {}
    50 10 "queue.declare" QUEUE_DECLARE QueueDeclare { ticket: u16, queue: name, flags: u8, arguments: table }
    50 11 "queue.declare-ok" QUEUE_DECLARE_OK QueueDeclareOk { queue: short, messages: u32, consumers: u32 }
    50 20 "queue.bind" QUEUE_BIND QueueBind
        { ticket: u16, queue: name, exchange: name, routing_key: name, flags: u8, arguments: table }
    50 21 "queue.bind-ok" QUEUE_BIND_OK QueueBindOk {}
    50 30 "queue.purge" QUEUE_PURGE QueuePurge { ticket: u16, queue: name, flags: u8 }
    50 31 "queue.purge-ok" QUEUE_PURGE_OK QueuePurgeOk { messages: u32 }
    50 40 "queue.delete" QUEUE_DELETE QueueDelete { ticket: u16, queue: name, flags: u8 }
    50 41 "queue.delete-ok" QUEUE_DELETE_OK QueueDeleteOk { messages: u32 }
    50 50 "queue.unbind" QUEUE_UNBIND QueueUnbind
        { ticket: u16, queue: name, exchange: name, routing_key: name, arguments: table }
    50 51 "queue.unbind-ok" QUEUE_UNBIND_OK QueueUnbindOk {}
    60 10 "basic.qos" BASIC_QOS BasicQos { prefetch_size: u32, prefetch: u16, flags: u8 }
    60 11 "basic.qos-ok" BASIC_QOS_OK BasicQosOk {}
    60 20 "basic.consume" BASIC_CONSUME BasicConsume
        { ticket: u16, queue: name, tag: name, flags: u8, arguments: table }
    60 21 "basic.consume-ok" BASIC_CONSUME_OK BasicConsumeOk { tag: short }
    60 30 "basic.cancel" BASIC_CANCEL BasicCancel { tag: name, flags: u8 }
    60 31 "basic.cancel-ok" BASIC_CANCEL_OK BasicCancelOk { tag: short }
    60 40 "basic.publish" BASIC_PUBLISH BasicPublish { ticket: u16, exchange: short, routing_key: short, flags: u8 }
    60 50 "basic.return" BASIC_RETURN BasicReturn { code: u16, text: short, exchange: short, routing_key: short }
    60 60 "basic.deliver" BASIC_DELIVER BasicDeliver
        { tag: short, delivery_tag: u64, flags: u8, exchange: short, routing_key: short }
    60 70 "basic.get" BASIC_GET BasicGet { ticket: u16, queue: name, flags: u8 }
    60 71 "basic.get-ok" BASIC_GET_OK BasicGetOk
        { delivery_tag: u64, flags: u8, exchange: short, routing_key: short, messages: u32 }
    60 72 "basic.get-empty" BASIC_GET_EMPTY BasicGetEmpty { reserved: short }
    60 80 "basic.ack" BASIC_ACK BasicAck { delivery_tag: u64, flags: u8 }
    60 90 "basic.reject" BASIC_REJECT BasicReject { delivery_tag: u64, flags: u8 }
    60 100 "basic.recover-async" BASIC_RECOVER_ASYNC BasicRecoverAsync { flags: u8 }
    60 110 "basic.recover" BASIC_RECOVER BasicRecover { flags: u8 }
    60 111 "basic.recover-ok" BASIC_RECOVER_OK BasicRecoverOk {}
    60 120 "basic.nack" BASIC_NACK BasicNack { delivery_tag: u64, flags: u8 }
    85 10 "confirm.select" CONFIRM_SELECT ConfirmSelect { flags: u8 }
    85 11 "confirm.select-ok" CONFIRM_SELECT_OK ConfirmSelectOk {}
    90 10 "tx.select" TX_SELECT TxSelect {}
    90 11 "tx.select-ok" TX_SELECT_OK TxSelectOk {}
    90 20 "tx.commit" TX_COMMIT TxCommit {}
    90 21 "tx.commit-ok" TX_COMMIT_OK TxCommitOk {}
    90 30 "tx.rollback" TX_ROLLBACK TxRollback {}
    90 31 "tx.rollback-ok" TX_ROLLBACK_OK TxRollbackOk {}
}

impl<'a> Method<'a> {
    pub fn parse_checked(payload: &'a [u8], depth: u32) -> Result<Self, Malformed> {
        let method = Self::parse(payload)?;
        method.check(depth).map(|()| method)
    }

    pub fn to_vec(self) -> Vec<u8> {
        // Most methods fit, and growing would cost more than the rest.
        let mut payload = Vec::with_capacity(64);
        self.encode(&mut payload);
        payload
    }

    /// Clears the no-wait bit, and says whether it was set.
    pub fn take_no_wait(&mut self) -> bool {
        let (flags, bit) = match self {
            Self::ExchangeDeclare { flags, .. } | Self::QueueDeclare { flags, .. } => (flags, 16),
            Self::BasicConsume { flags, .. } => (flags, 8),
            Self::QueueDelete { flags, .. } => (flags, 4),
            Self::ExchangeDelete { flags, .. } => (flags, 2),
            Self::ExchangeBind { flags, .. }
            | Self::ExchangeUnbind { flags, .. }
            | Self::QueueBind { flags, .. }
            | Self::QueuePurge { flags, .. }
            | Self::BasicCancel { flags, .. }
            | Self::ConfirmSelect { flags } => (flags, 1),
            _ => return false,
        };
        let was_set = *flags & bit != 0;
        *flags &= !bit;
        was_set
    }

    /// The queue that the method acts on.
    pub fn queue_mut(&mut self) -> Option<&mut &'a [u8]> {
        match self {
            Self::QueueDeclare { queue, .. }
            | Self::QueueBind { queue, .. }
            | Self::QueueUnbind { queue, .. }
            | Self::QueuePurge { queue, .. }
            | Self::QueueDelete { queue, .. }
            | Self::BasicConsume { queue, .. }
            | Self::BasicGet { queue, .. } => Some(queue),
            _ => None,
        }
    }

    pub fn queue(mut self) -> Option<&'a [u8]> {
        self.queue_mut().copied()
    }

    /// The exchange and routing key of a method that carries content.
    pub fn route_mut(&mut self) -> Option<(&mut &'a [u8], &mut &'a [u8])> {
        match self {
            Self::BasicPublish { exchange, routing_key, .. }
            | Self::BasicReturn { exchange, routing_key, .. }
            | Self::BasicDeliver { exchange, routing_key, .. }
            | Self::BasicGetOk { exchange, routing_key, .. } => Some((exchange, routing_key)),
            _ => None,
        }
    }
}

/// basic.publish alone, because the full parser is too large to inline on the busiest path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub flags: u8,
}

impl<'a> Publish<'a> {
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        reader.take(6)?;
        let publish = Self { exchange: reader.short()?, routing_key: reader.short()?, flags: reader.u8()? };
        reader.finish().map(|()| publish)
    }
}

/// basic.deliver alone, for the same reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deliver<'a> {
    pub tag: &'a [u8],
    pub delivery_tag: u64,
    pub flags: u8,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

impl<'a> Deliver<'a> {
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        reader.take(4)?;
        let (tag, delivery_tag, flags) = (reader.short()?, reader.u64()?, reader.u8()?);
        let deliver = Self { tag, delivery_tag, flags, exchange: reader.short()?, routing_key: reader.short()? };
        reader.finish().map(|()| deliver)
    }
}
