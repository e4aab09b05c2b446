//! A count of the memory that this worker holds. Whatever owns memory owns a charge for it.

use std::cell::Cell;
use std::collections::VecDeque;

const BUFFERS: usize = 0;
const STATE: usize = 1;
const TO_BROKER: usize = 2;

thread_local! {
    static HELD: [Cell<usize>; 3] = const { [const { Cell::new(0) }; 3] };
}

/// Bytes that count toward `limits.buffer_total` until this is dropped, on the thread that made it.
#[derive(Debug, Default)]
pub struct Count<const ACCOUNT: usize>(usize);

/// For bytes on their way, which go when a peer takes them.
pub type Charge = Count<BUFFERS>;
/// For what lasts as long as a client, a channel or a consumer does.
pub type StateCharge = Count<STATE>;
/// For those buffers that only a broker can take, and that an alarm or an outage keeps. They have a `Charge` as well.
pub type ToBrokerCount = Count<TO_BROKER>;

impl<const ACCOUNT: usize> Count<ACCOUNT> {
    pub fn of(bytes: usize) -> Self {
        let mut count = Self(0);
        count.set(bytes);
        count
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.0
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        HELD.with(|held| held[ACCOUNT].set((held[ACCOUNT].get() + bytes).saturating_sub(self.0)));
        self.0 = bytes;
    }

    #[inline]
    pub fn add(&mut self, bytes: usize) {
        self.set(self.0 + bytes);
    }

    #[inline]
    pub fn remove(&mut self, bytes: usize) {
        self.set(self.0.saturating_sub(bytes));
    }
}

impl<const ACCOUNT: usize> Drop for Count<ACCOUNT> {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub buffers: usize,
    pub state: usize,
    pub to_broker: usize,
}

/// The sums of this thread's charges.
#[inline]
pub fn held() -> Held {
    HELD.with(|held| Held { buffers: held[BUFFERS].get(), state: held[STATE].get(), to_broker: held[TO_BROKER].get() })
}

/// What the allocator hands out for this many bytes: it has four sizes for each doubling.
#[inline]
pub fn allocation(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16))
}

/// What an entry of a B-tree takes, whose nodes may be half empty.
pub const fn tree_entry<T>() -> usize {
    2 * size_of::<T>() + 8
}

/// Gives back the room of a queue that was once much longer.
#[inline]
pub fn shrink<T>(queue: &mut VecDeque<T>) {
    const FEW: usize = 8;
    if queue.capacity() > FEW && queue.len() < queue.capacity() / 4 {
        queue.shrink_to(2 * queue.len());
    }
}

/// Lets the simulator run several workers on one thread.
#[cfg(test)]
pub fn swap_held(Held { buffers, state, to_broker }: Held) -> Held {
    let before = held();
    HELD.with(|held| held.iter().zip([buffers, state, to_broker]).for_each(|(cell, bytes)| cell.set(bytes)));
    before
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_charge_counts_in_its_own_account_until_it_is_dropped() {
        let (mut buffer, state) = (Charge::of(100), StateCharge::of(7));
        buffer.remove(40);
        assert_eq!(held(), Held { buffers: 60, state: 7, to_broker: 0 });
        drop((buffer, state));
        assert_eq!(held(), Held::default());
    }

    #[test]
    fn an_allocation_is_at_most_a_quarter_larger_than_its_bytes() {
        assert_eq!([0, 1, 128, 129, 1025, 131_072].map(allocation), [0, 16, 128, 160, 1280, 131_072]);
    }

    #[test]
    fn a_queue_that_has_emptied_gives_back_its_room() {
        let mut queue: VecDeque<_> = (0..10_000).collect();
        while queue.pop_front().is_some() {
            shrink(&mut queue);
            assert!(queue.capacity() <= 8.max(4 * queue.len() + 3));
        }
    }
}
