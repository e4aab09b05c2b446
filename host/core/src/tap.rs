//! Copies of the method frames between clients and the proxy, for `amqplug tap`.

use std::sync::Arc;

use crate::frame::MethodId;
use crate::policy::{ClientInfo, Direction};

/// What is kept between two calls of `take`.
const MOST_FRAMES: usize = 4096;
const MOST_BYTES: usize = 1024 * 1024;

/// Frames that carry a secret are cut to their class and method numbers.
#[derive(Clone, Debug)]
pub struct Tapped {
    pub client: Arc<ClientInfo>,
    pub channel: u16,
    pub direction: Direction,
    pub payload: Vec<u8>,
    /// The size of the body that goes with it.
    pub body_size: Option<u64>,
}

#[derive(Default)]
pub struct Tap {
    on: bool,
    frames: Vec<Tapped>,
    bytes: usize,
    dropped: u64,
}

impl Tap {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.on
    }

    pub fn switch(&mut self, on: bool) {
        if self.on != on {
            *self = Self { on, ..Self::default() };
        }
    }

    /// The frames seen since the last call, and how many more there was no room for.
    pub fn take(&mut self) -> (Vec<Tapped>, u64) {
        self.bytes = 0;
        (std::mem::take(&mut self.frames), std::mem::take(&mut self.dropped))
    }

    #[cold]
    pub fn record(
        &mut self,
        client: &Arc<ClientInfo>,
        channel: u16,
        direction: Direction,
        payload: &[u8],
        body_size: Option<u64>,
    ) {
        if self.frames.len() >= MOST_FRAMES || self.bytes >= MOST_BYTES {
            self.dropped += 1;
            return;
        }
        let payload = match MethodId::of(payload) {
            MethodId::CONNECTION_START_OK | MethodId::CONNECTION_SECURE_OK | MethodId::UPDATE_SECRET => &payload[..4],
            _ => payload,
        };
        self.bytes += payload.len();
        self.frames.push(Tapped { client: client.clone(), channel, direction, payload: payload.to_vec(), body_size });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Method;

    #[test]
    fn it_keeps_no_secret_and_counts_what_it_has_no_room_for() {
        let (mut tap, payload) = (Tap::default(), Method::UpdateSecret { secret: b"token", reason: b"" }.to_vec());
        (0..MOST_FRAMES + 3).for_each(|_| tap.record(&Arc::default(), 0, Direction::ToBroker, &payload, None));
        let (frames, dropped) = tap.take();
        assert_eq!((frames.len(), dropped, &frames[0].payload[..]), (MOST_FRAMES, 3, &payload[..4]));
    }
}
