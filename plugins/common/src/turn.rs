//! Lets one of a client's channels at a time call the broker.
//!
//! A refusal fails all of a client's open calls. So a plugin that learns from refusals must know whose each one is.

use std::time::Duration;

use amqplug_sdk::calls::{self, Context};
use amqplug_sdk::{ClientId, store, verdicts};

/// In an outage an event waits as it would without the plugin. `limits.max_hold` caps this.
const PATIENCE: Duration = Duration::from_secs(15 * 60);
/// Frees a turn whose result was lost to a fault.
const LONGEST_TURN: Duration = Duration::from_secs(30);
/// Frees a turn that was kept for a channel that has closed since.
const LONGEST_KEPT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

/// The first byte of a note. The rest is the plugin's.
const CALLING: u8 = 0;
const WAITING: u8 = 1;

fn key(client: ClientId) -> String {
    format!("turn:{client}")
}

fn claim(client: ClientId, expected: Option<&[u8]>, holder: &[u8], lifetime: Duration) -> bool {
    store::compare_and_set(&key(client), expected, holder, Some(lifetime)).unwrap_or(true)
}

/// Defers the current event. If it is not this channel's turn, the event is resumed with `note` once it is.
pub fn defer(client: ClientId, channel: u16, note: &[u8]) -> Option<Turn> {
    let (ticket, channel) = (verdicts::defer(PATIENCE), channel.to_le_bytes());
    if claim(client, None, &[], LONGEST_TURN) || claim(client, Some(&channel), &[], LONGEST_TURN) {
        return Some(Turn(Context::new(client, PATIENCE).ticket(ticket)));
    }
    calls::wait(&Context::new(client, POLL).ticket(ticket).note([&[WAITING][..], &channel, note].concat()));
    None
}

pub struct Turn(Context);

impl Turn {
    /// For a call whose result is to come back from [`own_note`].
    pub fn context(&self, note: &[u8]) -> Context {
        self.0.clone().note([&[CALLING][..], note].concat())
    }
}

/// The note of a call that was made in a turn. None for the timer of a channel that waits, which is handled here.
pub fn own_note(context: &Context) -> Option<&[u8]> {
    match &context.note[..] {
        [CALLING, note @ ..] => return Some(note),
        [WAITING, low, high, note @ ..] if claim(context.client, None, &[*low, *high], LONGEST_KEPT) => {
            verdicts::resume(context.ticket, note);
        }
        [WAITING, ..] => calls::wait(context),
        _ => {}
    }
    None
}

/// Follows the result of a turn's last call.
pub fn end(client: ClientId) {
    store::delete(&key(client));
}

#[cfg(test)]
mod tests {
    use amqplug_sdk::testing::{Request, take_requests};

    use super::*;

    #[test]
    fn a_channel_waits_until_the_turn_before_it_has_ended() {
        let first = defer(1, 1, b"").unwrap();
        assert!(defer(2, 1, b"").is_some() && defer(1, 2, b"again").is_none());
        let Some(Request::Wait(timer)) = take_requests().pop() else { panic!("no timer") };
        assert_eq!((own_note(&timer), take_requests()), (None, vec![Request::Wait(timer.clone())]));

        assert_eq!(own_note(&first.context(b"mine")), Some(&b"mine"[..]));
        end(1);
        own_note(&timer);
        assert_eq!(take_requests(), [Request::Resume { ticket: timer.ticket, note: b"again".into() }]);
        assert!(defer(1, 3, b"").is_none() && defer(1, 2, b"").is_some());
    }
}
