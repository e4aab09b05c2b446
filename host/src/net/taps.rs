//! Copies of frames for `amqplug tap`. A slow reader misses frames and slows nothing.

use amqplug_core::{Core, Policy};
use tokio::sync::mpsc::Sender;
use tokio::sync::mpsc::error::TrySendError;

use super::handle::TapBatch;

const MAX_TAPS: usize = 16;

struct Tap {
    sink: Sender<TapBatch>,
    dropped: u64,
}

#[derive(Default)]
pub(super) struct Taps(Vec<Tap>);

impl Taps {
    pub fn add<P: Policy>(&mut self, sink: Sender<TapBatch>, core: &mut Core<P>) {
        self.fan_out(core);
        if self.0.len() < MAX_TAPS {
            self.0.push(Tap { sink, dropped: 0 });
            core.set_tapping(true);
        }
    }

    pub fn fan_out<P: Policy>(&mut self, core: &mut Core<P>) {
        if self.0.is_empty() {
            return;
        }
        let (frames, dropped) = core.take_tapped();
        self.0.retain_mut(|tap| {
            tap.dropped += dropped;
            if frames.is_empty() && tap.dropped == 0 {
                return !tap.sink.is_closed();
            }
            match tap.sink.try_reserve() {
                Ok(room) => room.send(TapBatch { frames: frames.clone(), dropped: std::mem::take(&mut tap.dropped) }),
                Err(TrySendError::Full(())) => tap.dropped += frames.len() as u64,
                Err(TrySendError::Closed(())) => return false,
            }
            true
        });
        if self.0.is_empty() {
            core.set_tapping(false);
        }
    }
}
