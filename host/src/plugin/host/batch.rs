//! The `batch-verdicts` import. The host hears of each verdict before the guest goes on, so that a fault, a deadline or
//! a request belongs to one publish, as in a call of its own.

use amqplug_core::HeaderEdit;
use amqplug_core::batch::Passed;

use super::Host;
use crate::plugin::bindings::batch_verdicts;
use crate::plugin::bindings::types::Field;
use crate::plugin::convert::header_edit;

/// The verdicts that have been taken in the running call.
#[derive(Default)]
pub struct Taken {
    /// How many more may be.
    room: usize,
    takes_edits: bool,
    passed: Vec<Passed>,
}

impl Taken {
    /// For a batch of this many publishes.
    pub fn new(len: usize, takes_edits: bool) -> Self {
        Self { room: len.saturating_sub(1), takes_edits, passed: Vec::new() }
    }

    pub fn into_passed(self) -> Vec<Passed> {
        self.passed
    }

    #[inline]
    fn forward(&mut self) -> bool {
        if self.passed.last().is_some_and(|last| last.edit.is_none()) { self.repeat() } else { self.add(None) }
    }

    fn edit(&mut self, edit: Option<HeaderEdit>) -> bool {
        if edit.is_some() && self.takes_edits { self.add(edit) } else { self.end() }
    }

    fn add(&mut self, edit: Option<HeaderEdit>) -> bool {
        if self.room > 0 {
            self.passed.push(Passed { count: 0, edit });
        }
        self.repeat()
    }

    #[inline]
    fn repeat(&mut self) -> bool {
        let Some(last) = self.passed.last_mut().filter(|_| self.room > 0) else { return self.end() };
        (last.count, self.room) = (last.count + 1, self.room - 1);
        true
    }

    fn end(&mut self) -> bool {
        self.room = 0;
        false
    }
}

impl Host {
    /// Ends the batch at a publish that has led to more than a verdict, or whose time is being counted.
    #[inline]
    fn taken(&mut self) -> &mut Taken {
        if self.requests.is_some() || !self.actions.is_empty() || self.timer.has_checked_in() {
            self.batch.end();
        }
        &mut self.batch
    }
}

impl batch_verdicts::Host for Host {
    #[inline]
    fn forward(&mut self) -> bool {
        self.taken().forward()
    }

    fn edit_headers(&mut self, set: Vec<Field>, remove: Vec<String>) -> bool {
        self.taken().edit(header_edit(&set, remove))
    }

    #[inline]
    fn repeat(&mut self) -> bool {
        self.taken().repeat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit() -> Option<HeaderEdit> {
        header_edit(&[], vec!["trace".into()])
    }

    fn counts(taken: Taken) -> Vec<(usize, bool)> {
        taken.into_passed().iter().map(|passed| (passed.count, passed.edit.is_some())).collect()
    }

    #[test]
    fn all_but_the_last_verdict_are_taken() {
        let mut taken = Taken::new(6, true);
        let answers = [taken.forward(), taken.forward(), taken.edit(edit()), taken.repeat(), taken.forward()];
        assert_eq!((answers, taken.edit(edit())), ([true; 5], false));
        assert_eq!(counts(taken), [(2, false), (2, true), (1, false)]);
    }

    #[test]
    fn none_is_taken_after_a_refusal_or_outside_a_batch() {
        let refusals: [fn(&mut Taken) -> bool; 3] = [Taken::repeat, |it| it.edit(None), |it| it.edit(edit())];
        for refused in refusals {
            let mut taken = Taken::new(9, false);
            assert_eq!((refused(&mut taken), taken.forward(), counts(taken)), (false, false, vec![]));
        }
        assert!(!Taken::default().forward());
    }
}
