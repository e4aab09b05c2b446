//! Batches of publishes, for a client whose publishes one plugin at most wants.

use amqplug_core::batch::{BatchEvent, BatchVerdict, LONGEST_BATCH, Passed};
use amqplug_core::policy::{ClientInfo, MessageVerdict};

use super::traffic;
use crate::plugin::convert::Routes;
use crate::plugin::effects::Effects;
use crate::plugin::slot::Slot;

fn wants_publishes_of(slot: &Slot, client: &ClientInfo) -> bool {
    slot.subscribed.publishes.is_some() && slot.audience.includes(client)
}

/// With two plugins, the first would judge publishes that the second may yet hold up.
pub fn longest(slots: &[Slot], client: &ClientInfo) -> usize {
    let mut wanting = slots.iter().filter(|slot| wants_publishes_of(slot, client));
    match (wanting.next(), wanting.next()) {
        (None, _) => LONGEST_BATCH,
        (Some(only), None) => only.longest_batch(),
        (Some(_), Some(_)) => 0,
    }
}

pub fn judge(slots: &mut [Slot], effects: &mut Effects, event: &BatchEvent) -> BatchVerdict {
    let Some(slot) = slots.iter_mut().find(|slot| wants_publishes_of(slot, event.client)) else {
        let passed = vec![Passed { count: event.batch.len(), edit: None }];
        return BatchVerdict { passed, next: MessageVerdict::Forward };
    };
    let (passed, answer) = Routes::of(event.batch).map(|routes| slot.ask_batch(event, &routes)).unwrap_or_default();
    let count = passed.iter().map(|passed| passed.count).sum();
    slot.note_batch_end(count + 1);
    let next = event.with_publish(count, |next| traffic::message(slots, effects, next, None, answer));
    BatchVerdict { passed, next: next.unwrap_or(MessageVerdict::Forward) }
}
