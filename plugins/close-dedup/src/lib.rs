//! Counts every channel close by its origin, and forgives the repeats that would otherwise cost a
//! client its connection.

use amqplug_sdk::{
    ChannelState, Channels, CloseEvent, CloseOrigin, CloseVerdict, Plugin, Subscriptions, debug, metrics,
};

struct CloseDedup;

fn label(origin: CloseOrigin) -> &'static str {
    match origin {
        CloseOrigin::Client => "client",
        CloseOrigin::Broker => "broker",
        CloseOrigin::ClientGone => "client_gone",
        CloseOrigin::Plugin => "plugin",
    }
}

impl Plugin for CloseDedup {
    type Settings = ();

    fn configure((): ()) -> Result<(Self, Subscriptions), String> {
        // A series that starts at 0 lets a dashboard see its first rise.
        for origin in [CloseOrigin::Client, CloseOrigin::Broker, CloseOrigin::ClientGone, CloseOrigin::Plugin] {
            metrics::count("closes_total", &[("origin", label(origin))], 0);
            metrics::count("suppressed_total", &[("origin", label(origin))], 0);
        }
        Ok((Self, Subscriptions::new().closes()))
    }
}

impl Channels for CloseDedup {
    fn on_close(&mut self, event: CloseEvent) -> CloseVerdict {
        let origin = label(event.origin);
        metrics::count("closes_total", &[("origin", origin)], 1);
        if matches!(event.state, ChannelState::Open | ChannelState::NeverOpened) {
            return CloseVerdict::Forward;
        }
        metrics::count("suppressed_total", &[("origin", origin)], 1);
        debug!("suppressed a repeated close of channel {} of client {} (origin {origin})", event.channel, event.client);
        if event.origin == CloseOrigin::Client { CloseVerdict::Answer } else { CloseVerdict::Suppress }
    }
}

amqplug_sdk::export!(CloseDedup: Channels);

#[cfg(test)]
mod tests {
    use amqplug_sdk::{Reply, testing};

    use super::*;

    fn close(origin: CloseOrigin, state: ChannelState) -> CloseVerdict {
        CloseDedup.on_close(CloseEvent { client: 1, channel: 1, origin, state, reply: Reply::new(200, "") })
    }

    fn counts(origin: &str) -> [f64; 2] {
        ["closes_total", "suppressed_total"].map(|name| testing::metric(name, &[("origin", origin)]))
    }

    #[test]
    fn a_clients_own_repeat_is_answered() {
        assert_eq!(close(CloseOrigin::Client, ChannelState::Open), CloseVerdict::Forward);
        assert_eq!(close(CloseOrigin::Client, ChannelState::Closing), CloseVerdict::Answer);
        assert_eq!(close(CloseOrigin::Client, ChannelState::Closed), CloseVerdict::Answer);
        assert_eq!(counts("client"), [3.0, 2.0]);
    }

    #[test]
    fn clean_up_after_a_close_is_suppressed() {
        assert_eq!(close(CloseOrigin::Broker, ChannelState::Open), CloseVerdict::Forward);
        assert_eq!(close(CloseOrigin::ClientGone, ChannelState::Closing), CloseVerdict::Suppress);
        assert_eq!((counts("broker"), counts("client_gone")), ([1.0, 0.0], [1.0, 1.0]));
    }

    #[test]
    fn closing_what_was_never_open_is_not_forgiven() {
        assert_eq!(close(CloseOrigin::Client, ChannelState::NeverOpened), CloseVerdict::Forward);
        assert_eq!(counts("client"), [1.0, 0.0]);
    }
}
