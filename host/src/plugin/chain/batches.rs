//! Batches of publishes: those that no plugin wants pass, and those that one alone wants go into it together.

use amqplug_core::batch::{BatchEvent, BatchVerdict, LONGEST_BATCH};
use amqplug_core::policy::{ClientInfo, MessageVerdict};

use super::traffic;
use crate::plugin::convert::Routes;
use crate::plugin::effects::Effects;
use crate::plugin::slot::Slot;

fn wants_publishes_of(slot: &Slot, client: &ClientInfo) -> bool {
    slot.subscribed.publishes.is_some() && slot.audience.includes(client)
}

pub fn longest(slots: &[Slot], client: &ClientInfo) -> usize {
    let wanting = || slots.iter().filter(|slot| wants_publishes_of(slot, client));
    let two_want_all = wanting().filter(|slot| slot.subscribed.routes.is_everything()).nth(1).is_some();
    if two_want_all { 0 } else { wanting().map(Slot::longest_batch).min().unwrap_or(LONGEST_BATCH) }
}

pub fn judge(slots: &mut [Slot], effects: &mut Effects, event: &BatchEvent) -> BatchVerdict {
    let (mut wanted, mut only) = (0, None);
    for slot in slots.iter_mut().filter(|slot| wants_publishes_of(slot, event.client)) {
        let places = slot.subscribed.routes.select(event.batch);
        if places != 0 {
            // With two plugins, the first would judge publishes that the second may yet hold up.
            only = (wanted == 0 && slot.subscribed.takes_batches).then_some(slot);
            wanted |= places;
        }
    }
    let asked = only.and_then(|slot| slot.ask_batch(event, &Routes::of(event.batch, wanted)?));
    let (taken, answer) = asked.unzip();
    let (judged, edits) = taken.map(|taken| taken.into_verdicts()).unwrap_or_default();
    let passed = event.batch.len().min((wanted & !judged).trailing_zeros() as usize);
    slots.iter_mut().filter(|slot| wants_publishes_of(slot, event.client)).for_each(|it| it.note_batch_end(passed + 1));
    let next = event.with_publish(passed, |next| traffic::message(slots, effects, next, None, answer));
    BatchVerdict { passed, edits, next: next.unwrap_or(MessageVerdict::Forward) }
}
