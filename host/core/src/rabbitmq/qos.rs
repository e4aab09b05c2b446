//! Prefetch limits as RabbitMQ applies them, which is not as the specification has it.

use crate::frame::Method;

/// 0 is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Qos {
    pub per_consumer: u16,
    pub global: u16,
    /// Until then `per_consumer` is the broker's `default_consumer_prefetch`, which a 0 would lift.
    pub is_set: bool,
}

impl Qos {
    /// What a basic.qos does. A per-consumer limit clears the global one.
    pub fn apply(&mut self, prefetch: u16, global: bool) {
        *self = if global {
            Self { global: prefetch, ..*self }
        } else {
            Self { per_consumer: prefetch, global: 0, is_set: true }
        };
    }

    /// Becomes `wanted`, and returns the requests that do the same to a broker's channel.
    pub fn change_to(&mut self, wanted: Self) -> [Option<Method<'static>>; 2] {
        let request = |prefetch, global: bool| Method::BasicQos { prefetch_size: 0, prefetch, flags: global.into() };
        // A global limit is lifted by a per-consumer request: where global qos is denied, the broker
        // would take a global 0 as a per-consumer 0.
        let resets = self.per_consumer != wanted.per_consumer
            || (wanted.is_set && !self.is_set)
            || (self.global > 0 && wanted.global == 0);
        let global = if resets { 0 } else { self.global };
        *self = Self { is_set: self.is_set || resets, ..wanted };
        [
            resets.then(|| request(wanted.per_consumer, false)),
            (global != wanted.global).then(|| request(wanted.global, true)),
        ]
    }

    /// For a consumer that began under `self`, on a channel that now has `current`. A quorum queue
    /// refuses a consumer under a global limit, so only one that began under such a limit gets it.
    pub fn for_reattaching(self, current: Self) -> Self {
        Self { global: if self.global > 0 { current.global } else { 0 }, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_requests_for_a_change_bring_a_broker_to_the_same_limits() {
        let all = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (1, 2)].map(|(per_consumer, global)| Qos {
            per_consumer,
            global,
            is_set: true,
        });
        for (from, to) in all.into_iter().flat_map(|from| all.map(|to| (from, to))) {
            let (mut ours, mut brokers) = (from, from);
            for request in ours.change_to(to).into_iter().flatten() {
                let Method::BasicQos { prefetch, flags, .. } = request else { panic!("not a qos") };
                assert!(from != to && (prefetch, flags) != (0, 1), "{from:?} to {to:?} sends {request:?}");
                brokers.apply(prefetch, flags == 1);
            }
            assert_eq!((ours, brokers), (to, to));
        }
    }

    #[test]
    fn a_prefetch_of_zero_is_sent_only_if_the_client_asked_for_it() {
        let requests = |is_set| Qos::default().change_to(Qos { is_set, ..Qos::default() }).iter().flatten().count();
        assert_eq!([false, true].map(requests), [0, 1]);
    }
}
