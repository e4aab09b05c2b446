//! Tells plugins of the results of their calls and the outcomes of their marks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::plugin::bindings::calls::CallResult;
use crate::plugin::context::{CallContext, Subject};
use crate::plugin::effects::{Effects, News, Notice, State};
use crate::plugin::instance::Instance;
use crate::plugin::slot::{Answer, Slot};
use crate::plugin::stats::Event;

/// After this long the rest wait a turn, so that traffic goes on.
const TURN: Duration = Duration::from_millis(10);

/// What these lead to waits for the next turn, so a plugin that answers each with another call holds up nothing.
pub fn deliver(slots: &mut [Slot], effects: &mut Effects) {
    let started = Instant::now();
    for _ in 0..effects.inbox.len() {
        let Some(notice) = effects.inbox.pop() else { break };
        deliver_one(slots, effects, notice);
        if started.elapsed() > TURN {
            break;
        }
    }
}

pub fn deliver_one(slots: &mut [Slot], effects: &mut Effects, Notice { to, news, message }: Notice) {
    // The plugin may need the room for its next step.
    drop(to.permit);
    let interface = if matches!(news, News::Result(..)) { "results" } else { "outcomes" };
    let Some(slot) =
        slots.iter_mut().find(|slot| Arc::ptr_eq(&slot.version.shared, &to.plugin) && slot.exports(interface))
    else {
        if let News::Result(call, _) = &news {
            effects.actions.extend(effects.tickets.end(call.ticket, &to.plugin, State::Withdrawn));
        }
        return;
    };
    let subject = Subject::Kept { channel: 0, message: message.as_ref() };
    let context = |event, given| CallContext { subject, given, ..CallContext::new(event, to.client.as_ref()) };
    match &news {
        News::Outcome(report) => {
            slot.ask(
                effects,
                &context(Event::Outcome, 0),
                |guest| guest.call(guest.exports.on_outcome, (report,)),
                |()| Ok(()),
            );
        }
        News::Result(call, result) => {
            let given = match &**result {
                CallResult::Fetched(fetched) => fetched.body.len(),
                CallResult::Responded(response) => response.body.len(),
                _ => 0,
            };
            let tell = |guest: &mut Instance| guest.call(guest.exports.on_result, (call, &**result));
            if !matches!(slot.ask(effects, &context(Event::Result, given as u64), tell, |()| Ok(())), Answer::Given(()))
            {
                effects.actions.extend(effects.tickets.end(call.ticket, &to.plugin, State::Failed));
            }
        }
    }
}
