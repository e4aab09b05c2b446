//! The `batch-verdicts` import. The host hears of each verdict before the guest goes on, so that a fault, a deadline or
//! a request belongs to one publish, as in a call of its own.

use amqplug_core::HeaderEdit;
use amqplug_core::batch::{Edited, Places};

use super::Host;
use crate::plugin::bindings::batch_verdicts;
use crate::plugin::bindings::types::Field;
use crate::plugin::convert::header_edit;

/// The verdicts that have been taken in the running call.
#[derive(Default)]
pub struct Taken {
    /// The publishes on which one may still be.
    open: Places,
    judged: Places,
    takes_edits: bool,
    edits: Vec<Edited>,
}

impl Taken {
    /// For a call with these publishes, of which there is at least one.
    pub fn new(places: Places, takes_edits: bool) -> Self {
        Self { open: places ^ 1 << places.ilog2(), takes_edits, ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.judged.count_ones() as usize
    }

    /// How many are forwarded as they are, and how many edited.
    pub fn counts(&self) -> (u64, u64) {
        let edited: u32 = self.edits.iter().map(|it| it.places.count_ones()).sum();
        ((self.judged.count_ones() - edited).into(), edited.into())
    }

    pub fn into_verdicts(self) -> (Places, Vec<Edited>) {
        (self.judged, self.edits)
    }

    /// 0 if there is none.
    #[inline]
    fn take_next(&mut self) -> Places {
        let next = self.open & self.open.wrapping_neg();
        (self.open, self.judged) = (self.open ^ next, self.judged | next);
        next
    }

    #[inline]
    fn forward(&mut self) -> bool {
        self.take_next() != 0
    }

    fn edit(&mut self, edit: Option<HeaderEdit>) -> bool {
        let Some(edit) = edit.filter(|_| self.takes_edits && self.open != 0) else { return self.end() };
        let places = self.take_next();
        self.edits.push(Edited { places, edit });
        true
    }

    #[inline]
    fn repeat(&mut self) -> bool {
        let Some(previous) = self.judged.checked_ilog2() else { return self.end() };
        let next = self.take_next();
        if let Some(last) = self.edits.last_mut().filter(|last| last.places >> previous != 0) {
            last.places |= next;
        }
        next != 0
    }

    fn end(&mut self) -> bool {
        self.open = 0;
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

    fn places(taken: Taken) -> (Places, Vec<Places>) {
        let (judged, edits) = taken.into_verdicts();
        (judged, edits.iter().map(|it| it.places).collect())
    }

    #[test]
    fn all_but_the_last_verdict_are_taken_each_for_its_place() {
        let mut taken = Taken::new(0b1110_1110, true);
        let answers = [taken.forward(), taken.repeat(), taken.edit(edit()), taken.repeat(), taken.forward()];
        assert_eq!((answers, taken.edit(edit()), taken.counts()), ([true; 5], false, (3, 2)));
        assert_eq!(places(taken), (0b0110_1110, vec![0b0010_1000]));
    }

    #[test]
    fn a_repeat_after_a_forward_does_not_take_an_earlier_edit() {
        let mut taken = Taken::new(0b1111, true);
        assert!(taken.edit(edit()) && taken.forward() && taken.repeat());
        assert_eq!(places(taken), (0b0111, vec![0b0001]));
    }

    #[test]
    fn none_is_taken_after_a_refusal_or_outside_a_batch() {
        let refusals: [fn(&mut Taken) -> bool; 3] = [Taken::repeat, |it| it.edit(None), |it| it.edit(edit())];
        for refused in refusals {
            let mut taken = Taken::new(Places::MAX, false);
            assert_eq!((refused(&mut taken), taken.forward(), places(taken)), (false, false, (0, vec![])));
        }
        assert!(!Taken::default().forward());
    }
}
