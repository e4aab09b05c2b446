//! The test policy's tickets and marks.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::oracle::Oracle;
use crate::Time;
use crate::policy::{ActionKind, Bookmark, Outcome, PluginAction, Resumed, Ticket, Watcher};

/// What a ticket or a mark is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum About {
    Login,
    Method(Vec<u8>),
    Publish(usize),
    /// These two by the delivery's serial number.
    Delivery(usize),
    Settlement(usize),
}

struct Kept {
    event: (u64, u16, About),
    until: Time,
    is_resumed: Arc<AtomicBool>,
}

impl Bookmark for Kept {
    fn is_resumed(&self) -> bool {
        self.is_resumed.load(Relaxed)
    }
}

type Outcomes = Arc<Mutex<Vec<(About, Option<Outcome>)>>>;

pub struct Probe {
    pub about: About,
    outcome: Option<Outcome>,
    outcomes: Outcomes,
}

impl Watcher for Probe {
    fn end(mut self: Box<Self>, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.outcomes.lock().unwrap().push((self.about.clone(), self.outcome));
    }
}

#[derive(Default)]
pub struct Deferring {
    /// With when each is to be resumed, and whom that wakes.
    tickets: Vec<(Time, u64, u16, Weak<AtomicBool>)>,
    outcomes: Outcomes,
}

impl Deferring {
    /// A ticket whose `resume_after` is past its `wait` runs out.
    pub fn defer(&mut self, event: (u64, u16, About), now: Time, resume_after: Duration, wait: Duration) -> Ticket {
        let is_resumed = Arc::new(AtomicBool::new(false));
        self.tickets.push((now + resume_after, event.0, event.1, Arc::downgrade(&is_resumed)));
        Ticket { wait, bookmark: Box::new(Kept { event, until: now + wait, is_resumed }) }
    }

    /// Checks an event that comes back, and names its case of `MUST_BE_SEEN`.
    pub fn check(resumed: Resumed, event: &(u64, u16, About), now: Time, is_unstoppable: bool) -> Option<&'static str> {
        let kept = (resumed? as Box<dyn Any>).downcast::<Kept>().unwrap();
        assert_eq!(kept.event, *event, "a ticket came back with another event");
        assert!(kept.is_resumed() || now >= kept.until || is_unstoppable, "a ticket came back early");
        Some(match event.2 {
            _ if !kept.is_resumed() => "ticket ran out",
            About::Login => "login resumed",
            About::Method(_) => "request resumed",
            About::Publish(_) => "publish resumed",
            About::Delivery(_) => "delivery resumed",
            About::Settlement(_) => "settlement resumed",
        })
    }

    pub fn next_due(&self) -> Option<Time> {
        self.tickets.iter().filter(|(.., state)| state.strong_count() > 0).map(|&(due, ..)| due).min()
    }

    pub fn resume_due(&mut self, now: Time) -> Vec<PluginAction> {
        let due = self.tickets.extract_if(.., |(due, ..)| *due <= now);
        let wake = |(_, client, channel, state): (_, _, _, Weak<AtomicBool>)| {
            state.upgrade()?.store(true, Relaxed);
            Some(PluginAction { client, kind: ActionKind::Wake { channel } })
        };
        due.filter_map(wake).collect()
    }

    pub fn mark(&self, about: About) -> Box<Probe> {
        Box::new(Probe { about, outcome: None, outcomes: self.outcomes.clone() })
    }

    /// The marks and tickets that the core still has.
    pub fn open(&self) -> usize {
        Arc::strong_count(&self.outcomes) - 1
            + self.tickets.iter().filter(|(.., state)| state.strong_count() > 0).count()
    }

    pub fn check_outcomes(&self, oracle: &mut Oracle) {
        for (about, outcome) in std::mem::take(&mut *self.outcomes.lock().unwrap()) {
            let (is_true, what) = match (&about, outcome) {
                (_, None) => (true, "marked message lost"),
                (About::Publish(it), Some(Outcome::Confirmed)) => {
                    (oracle.messages[*it].is_stored(), "marked publish confirmed")
                }
                (About::Publish(it), Some(Outcome::Nacked)) => (oracle.messages[*it].refused, "marked publish nacked"),
                (About::Publish(it), Some(Outcome::Returned)) => {
                    (oracle.messages[*it].is_stored() || oracle.messages[*it].refused, "marked publish returned")
                }
                (About::Publish(_), Some(Outcome::Sent)) => (true, "marked message sent"),
                (About::Delivery(it), Some(Outcome::Sent)) => (oracle.deliveries[*it].no_ack, "marked message sent"),
                (About::Delivery(it), Some(Outcome::Settled(_))) => {
                    (!oracle.deliveries[*it].asked.is_empty(), "marked delivery settled")
                }
                _ => (false, ""),
            };
            assert!(is_true, "the policy was told that {about:?} was {outcome:?}");
            oracle.saw(what);
        }
    }
}
