//! A sorted queue in blocks, so that a change in its middle moves one block's runs and not half of all.

use std::collections::VecDeque;

use crate::charge::{self, StateCharge};

const BLOCK: usize = 128;

/// A block, and a place in it.
pub type Place = (usize, usize);

/// No block is empty, unless it is the only one.
#[derive(Debug)]
pub struct Runs<T> {
    blocks: VecDeque<VecDeque<T>>,
    charge: StateCharge,
}

impl<T> Default for Runs<T> {
    fn default() -> Self {
        Self { blocks: VecDeque::new(), charge: StateCharge::default() }
    }
}

impl<T: Copy> Runs<T> {
    /// With the spare room in its block.
    pub const RUN_BYTES: usize = 2 * size_of::<T>();

    #[inline]
    pub fn len(&self) -> usize {
        self.charge.bytes() / Self::RUN_BYTES
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.blocks.iter().flatten().inspect(|_| crate::steps::count(1))
    }

    /// From the first that fails `is_before`.
    pub fn iter_from(&self, is_before: impl Fn(&T) -> bool) -> impl Iterator<Item = &T> {
        let (block, at) = self.find(is_before).map_or((self.blocks.len(), 0), |(place, _)| place);
        self.blocks.range(block..).flatten().skip(at).inspect(|_| crate::steps::count(1))
    }

    #[inline]
    pub fn first(&self) -> Option<&T> {
        self.blocks.front()?.front()
    }

    #[inline]
    pub fn last(&self) -> Option<&T> {
        self.blocks.back()?.back()
    }

    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut T> {
        self.blocks.back_mut()?.back_mut()
    }

    /// The first that fails `is_before`.
    #[inline]
    pub fn find(&self, is_before: impl Fn(&T) -> bool) -> Option<(Place, T)> {
        if let Some(&first) = self.first().filter(|first| !is_before(first)) {
            return Some(((0, 0), first));
        }
        let block = self.blocks.partition_point(|block| block.back().is_none_or(&is_before));
        let at = self.blocks.get(block)?.partition_point(is_before);
        Some(((block, at), self.blocks[block][at]))
    }

    #[inline]
    pub fn set(&mut self, (block, at): Place, run: T) {
        self.blocks[block][at] = run;
    }

    #[inline]
    pub fn push(&mut self, run: T) {
        match self.blocks.back_mut().filter(|last| last.len() < BLOCK) {
            Some(last) => last.push_back(run),
            None => {
                self.blocks.reserve_exact(usize::from(self.blocks.is_empty()));
                self.blocks.push_back([run].into());
            }
        }
        self.charge.add(Self::RUN_BYTES);
    }

    pub fn insert(&mut self, (block, at): Place, run: T) {
        crate::steps::count(self.blocks[block].len());
        self.blocks[block].insert(at, run);
        if self.blocks[block].len() > BLOCK {
            let half = self.blocks[block].split_off(BLOCK / 2);
            self.blocks[block].shrink_to(BLOCK);
            self.blocks.insert(block + 1, half);
        }
        self.charge.add(Self::RUN_BYTES);
    }

    #[inline]
    pub fn remove(&mut self, (block, at): Place) {
        crate::steps::count(at);
        self.blocks[block].remove(at);
        self.note_removed(block, 1);
    }

    /// Removes those that fail `is_before` and pass `is_within`, which all before them pass too.
    #[inline]
    pub fn remove_range(&mut self, is_before: impl Fn(&T) -> bool, is_within: impl Fn(&T) -> bool) {
        while let Some(((block, at), _)) = self.find(&is_before).filter(|(_, first)| is_within(first)) {
            let count = self.blocks[block].range(at..).take_while(|run| is_within(run)).count();
            crate::steps::count(at + count);
            self.blocks[block].drain(at..at + count);
            self.note_removed(block, count);
        }
    }

    #[inline]
    fn note_removed(&mut self, block: usize, count: usize) {
        charge::shrink(&mut self.blocks[block]);
        if self.blocks[block].is_empty() && self.blocks.len() > 1 {
            self.blocks.remove(block);
            charge::shrink(&mut self.blocks);
        }
        self.charge.remove(count * Self::RUN_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_range_is_removed_across_blocks(ranges in prop::collection::vec((0..600u32, 0..300u32), 1..12)) {
            let (mut runs, mut expected) = (Runs::default(), Vec::from_iter(0..500));
            expected.iter().for_each(|&number| runs.push(number));
            for (start, len) in ranges {
                runs.remove_range(|&number| number < start, |&number| number < start + len);
                expected.retain(|number| !(start..start + len).contains(number));
                prop_assert!(runs.iter().eq(&expected) && runs.len() == expected.len());
            }
        }
    }
}
