//! Why a channel needs its client's private link. A shared link carries only what cannot harm its other users.

use std::time::Duration;

use super::env::Env;
use crate::frame::{Method, Publish, flag};
use crate::policy::{ClientInfo, QueueTraits};
use crate::pool::Signature;
use crate::rabbitmq::hazards::{self, Hazard, REPLY_TO};
use crate::rabbitmq::qos::Qos;

/// Long enough for a client's burst of declares to need one move.
pub const BRIEFLY: Duration = Duration::from_secs(1);
/// Long enough for an application's retry, which is then to meet its error alone.
const FOR_A_RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    Consume,
    Get,
    Transaction,
    Exclusive,
    ReplyTo,
    /// An updated secret, or more exclusive queues than the journal holds.
    Connection,
    UntriedDeclare,
    Delete,
    /// A shared link was closed for a mistake that may have been this channel's.
    Suspect,
    Unusual,
}

/// What the choice of a pin needs to know of the channel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Situation {
    pub pin: Option<Pin>,
    pub has_consumer_lane: bool,
    pub qos: Qos,
}

impl Pin {
    /// The `reason` of `amqplug_pins_total`.
    pub fn label(self) -> &'static str {
        match self {
            Self::Consume => "consume",
            Self::Get => "get",
            Self::Transaction => "transaction",
            Self::Exclusive => "exclusive",
            Self::ReplyTo => "reply_to",
            Self::Connection => "connection",
            Self::UntriedDeclare => "untried_declare",
            Self::Delete => "delete",
            Self::Suspect => "suspect",
            Self::Unusual => "unusual",
        }
    }

    /// None if it leaves something behind on the link, and so lasts until the channel closes.
    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::Consume | Self::Get | Self::Transaction | Self::Exclusive | Self::ReplyTo | Self::Connection => None,
            Self::UntriedDeclare | Self::Delete | Self::Unusual => Some(BRIEFLY),
            Self::Suspect => Some(FOR_A_RETRY),
        }
    }

    pub fn lasts(self) -> bool {
        self.duration().is_none()
    }

    #[inline(always)]
    pub fn for_publish(client: &ClientInfo, publish: Publish, properties: &[u8]) -> Option<Self> {
        hazards::of_publish(client, publish, properties).map(|hazard| match hazard {
            Hazard::ReplyTo => Self::ReplyTo,
            Hazard::Unusual => Self::Unusual,
        })
    }

    /// The request seldom ends a connection, and leaves nothing behind on it.
    pub fn is_precaution(self) -> bool {
        matches!(self, Self::UntriedDeclare | Self::Delete)
    }

    /// A client that can have no new link takes no precautions, which would close it for certain.
    pub fn for_request(method: Method, channel: Situation, env: &Env) -> Option<Self> {
        Self::wanted_by(method, channel, env)
            .filter(|pin| !(pin.is_precaution() && env.session.membership().is_locked_out(env.cx.now)))
    }

    fn wanted_by(method: Method, channel: Situation, env: &Env) -> Option<Self> {
        if let Some(queue) = method.queue() {
            if queue.starts_with(REPLY_TO) {
                return Some(Self::ReplyTo);
            }
            if env.session.own_queue_traits(queue).exclusive || hazards::has_line_break(queue) {
                return Some(Self::Exclusive);
            }
        }
        match method {
            Method::QueueDeclare { flags, .. } if flags & flag::QUEUE_EXCLUSIVE != 0 => Some(Self::Exclusive),
            _ if hazards::names_unquotable(env.session.info(), method) => Some(Self::Unusual),
            Method::QueueDeclare { .. } | Method::ExchangeDeclare { .. } => {
                Signature::of(method).filter(|it| !env.pool.declares().contains(it)).map(|_| Self::UntriedDeclare)
            }
            Method::QueueBind { .. }
            | Method::ExchangeBind { .. }
            | Method::BasicQos { .. }
            | Method::ConfirmSelect { .. }
            | Method::ChannelFlow { .. }
            | Method::AccessRequest { .. } => None,
            Method::BasicCancel { .. } if channel.has_consumer_lane => None,
            Method::BasicConsume { queue, flags, arguments, .. }
                if flags & (flag::CONSUME_NO_ACK | flag::CONSUME_EXCLUSIVE) == 0
                    && arguments.0.is_empty()
                    && may_share(queue, channel, env) =>
            {
                None
            }
            Method::BasicConsume { .. } | Method::BasicRecover { .. } => Some(Self::Consume),
            Method::BasicGet { .. } => Some(Self::Get),
            Method::TxSelect {} => Some(Self::Transaction),
            Method::QueueDelete { .. }
            | Method::QueuePurge { .. }
            | Method::QueueUnbind { .. }
            | Method::ExchangeDelete { .. }
            | Method::ExchangeUnbind { .. } => Some(Self::Delete),
            _ => Some(Self::Unusual),
        }
    }
}

/// A consumer may share a link if its prefetch bounds what it can be sent, the broker has nothing to
/// choke on, and its queue would outlive a move to a private link.
fn may_share(queue: &[u8], channel: Situation, env: &Env) -> bool {
    env.cx.settings.pool.share_consumers
        && channel.qos.per_consumer > 0
        && channel.qos.global == 0
        && channel.pin != Some(Pin::Suspect)
        && (channel.has_consumer_lane || !channel.pin.is_some_and(Pin::lasts))
        && !hazards::is_unquotable(env.session.info(), [queue])
        && QueueTraits { expires: false, consumer_timeout: None, ..env.session.queue_traits(queue, env.cx) }
            == QueueTraits::default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, consume, declare, settings};

    #[test]
    fn a_declare_is_pinned_until_the_broker_has_taken_one_like_it() {
        let mut fixture = Fixture::with_links(0, settings());
        let env = fixture.env();
        assert_eq!(Pin::for_request(declare("a", 0), Situation::default(), &env), Some(Pin::UntriedDeclare));
        env.pool.declares_mut().insert(Signature::of(declare("a", 0)).unwrap());
        for (request, pin) in [
            (declare("b", 0), None),
            (declare("b", flag::DURABLE), Some(Pin::UntriedDeclare)),
            (declare("b", flag::PASSIVE), None),
            (declare("b", flag::QUEUE_EXCLUSIVE), Some(Pin::Exclusive)),
            (declare("b\n", flag::PASSIVE), Some(Pin::Exclusive)),
            (declare("amq.rabbitmq.reply-to.x", flag::PASSIVE), Some(Pin::ReplyTo)),
        ] {
            assert_eq!(Pin::for_request(request, Situation::default(), &env), pin, "{request:?}");
        }
    }

    #[test]
    fn a_consumer_shares_a_link_only_if_allowed_and_bounded() {
        let bounded = Situation { qos: Qos { per_consumer: 1, ..Qos::default() }, ..Situation::default() };
        for (allowed, channel, flags, pin) in [
            (true, bounded, 0, None),
            (false, bounded, 0, Some(Pin::Consume)),
            (true, Situation::default(), 0, Some(Pin::Consume)),
            (true, bounded, flag::CONSUME_NO_ACK, Some(Pin::Consume)),
            (true, Situation { pin: Some(Pin::Get), ..bounded }, 0, Some(Pin::Consume)),
        ] {
            let mut settings = settings();
            settings.pool.share_consumers = allowed;
            let mut fixture = Fixture::with_links(0, settings);
            assert_eq!(Pin::for_request(consume("q", "t", flags), channel, &fixture.env()), pin, "{channel:?}");
        }
    }
}
