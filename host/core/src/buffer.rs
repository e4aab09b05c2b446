//! Reusable byte buffers.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::BytesMut;

use crate::charge::{self, Charge};

/// One frame of RabbitMQ's default frame_max.
pub const LARGE: usize = 128 * 1024;
/// The first is enough for a few replies, so that a burst of heartbeats to many clients costs little.
const SIZES: [usize; 4] = [LARGE / 64, LARGE / 16, LARGE / 4, LARGE];
/// Fresh memory costs a page fault every 4 KiB, several times the cost of copying into it, so the spares
/// cover a few messages of 10 MB.
const MOST_SPARE_BYTES: usize = 256 * LARGE;
/// Of each size, what `trim` leaves.
const FEW_SPARES: usize = 2;

#[derive(Default)]
struct Spares {
    shelves: [Vec<BytesMut>; SIZES.len()],
    bytes: usize,
}

thread_local! {
    static SPARES: RefCell<Spares> = RefCell::default();
    static SPARE_LIMIT: Cell<usize> = const { Cell::new(MOST_SPARE_BYTES) };
}

/// An empty buffer with room for `need` bytes.
fn take(need: usize) -> BytesMut {
    let Some(shelf) = SIZES.iter().position(|&size| need <= size) else { return BytesMut::with_capacity(need) };
    let spare = SPARES.with_borrow_mut(|it| it.shelves[shelf].pop().inspect(|spare| it.bytes -= spare.capacity()));
    spare.unwrap_or_else(|| BytesMut::with_capacity(SIZES[shelf]))
}

/// Makes room for `more` bytes in a buffer that may be kept for long, and will come to have `most`. It grows with
/// what has arrived, so that a few bytes from a peer never cost much.
pub fn grow(buffer: &mut BytesMut, more: usize, most: usize) {
    if buffer.capacity() - buffer.len() < more {
        let need = most.min(2 * (buffer.len() + more)).max(buffer.len() + more);
        let mut larger = if need > LARGE / 2 { take(need) } else { BytesMut::with_capacity(charge::allocation(need)) };
        larger.extend_from_slice(buffer);
        recycle(std::mem::replace(buffer, larger));
    }
}

pub fn recycle(mut buffer: BytesMut) {
    let Some(shelf) = SIZES.iter().position(|&size| size == buffer.capacity()) else { return };
    buffer.clear();
    SPARES.with_borrow_mut(|spares| {
        if spares.bytes + buffer.capacity() <= SPARE_LIMIT.get() {
            spares.bytes += buffer.capacity();
            spares.shelves[shelf].push(buffer);
        }
    });
}

/// This worker's part of what the budget sets aside for spares.
pub fn limit_spares(bytes: usize) {
    SPARE_LIMIT.set(bytes.min(MOST_SPARE_BYTES));
}

pub fn has_surplus() -> bool {
    SPARES.with_borrow(|spares| spares.shelves.iter().any(|shelf| shelf.len() > FEW_SPARES))
}

/// Frees half of the spares.
pub fn trim() {
    SPARES.with_borrow_mut(|spares| {
        spares.shelves.iter_mut().for_each(|shelf| shelf.truncate(FEW_SPARES.max(shelf.len() / 2)));
        spares.bytes = spares.shelves.iter().zip(SIZES).map(|(shelf, size)| shelf.len() * size).sum();
    });
}

/// Bytes waiting for a socket. It holds no buffer while it is empty.
#[derive(Default)]
pub struct Outbox {
    earlier: VecDeque<BytesMut>,
    /// The chunk that is written to, and usually the only one.
    last: BytesMut,
    /// How much of the first chunk has been sent.
    offset: usize,
    len: usize,
    charge: Charge,
}

impl Outbox {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The memory that it takes.
    pub fn weight(&self) -> usize {
        self.charge.bytes()
    }

    /// Lets `fill` append to a buffer that has room for `need` bytes.
    #[inline(always)]
    pub fn write(&mut self, need: usize, fill: impl FnOnce(&mut BytesMut)) {
        if self.last.capacity() - self.last.len() < need {
            self.adopt(take(need.max(LARGE.min(2 * self.len))));
        }
        let (len, capacity) = (self.last.len(), self.last.capacity());
        fill(&mut self.last);
        self.len += self.last.len() - len;
        if self.last.capacity() != capacity {
            self.charge.add(self.last.capacity() - capacity);
        }
    }

    /// Appends a buffer without copying it.
    pub fn adopt(&mut self, chunk: BytesMut) {
        self.len += chunk.len();
        self.charge.add(chunk.capacity());
        let before = std::mem::replace(&mut self.last, chunk);
        if before.capacity() > 0 {
            self.earlier.push_back(before);
        }
    }

    fn chunks(&self) -> impl Iterator<Item = &BytesMut> {
        self.earlier.iter().chain(Some(&self.last).filter(|last| last.capacity() > 0))
    }

    pub fn slices<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let mut skip = self.offset;
        let fill = |(slice, chunk): (&mut IoSlice<'a>, &'a BytesMut)| {
            *slice = IoSlice::new(&chunk[std::mem::take(&mut skip)..]);
        };
        slices.iter_mut().zip(self.chunks()).map(fill).count()
    }

    pub fn consume(&mut self, count: usize) {
        let count = count.min(self.len);
        self.len -= count;
        self.offset += count;
        while let Some(sent) = self.earlier.pop_front_if(|first| first.len() <= self.offset) {
            self.release(sent);
        }
        charge::shrink(&mut self.earlier);
        if self.len == 0 {
            let sent = std::mem::take(&mut self.last);
            self.release(sent);
        }
    }

    fn release(&mut self, sent: BytesMut) {
        self.offset -= sent.len();
        self.charge.remove(sent.capacity());
        recycle(sent);
    }

    pub fn clear(&mut self) {
        self.consume(self.len);
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.chunks().map(BytesMut::capacity).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outbox_takes_little_more_than_its_bytes_and_nothing_once_they_are_sent() {
        let mut outbox = Outbox::default();
        for _ in 0..5000 {
            outbox.write(100, |out| out.extend_from_slice(&[0; 100]));
            assert!(outbox.weight() <= 2048 + 5 * outbox.len(), "{} for {}", outbox.weight(), outbox.len());
        }
        outbox.clear();
        assert_eq!(charge::held().buffers, 0);
    }

    #[test]
    fn a_buffer_grows_with_what_arrives_and_not_past_what_is_to_come() {
        let mut buffer = BytesMut::new();
        for count in 1..=1000 {
            grow(&mut buffer, 20, 20_000);
            buffer.extend_from_slice(&[count as u8; 20]);
            assert!(buffer.capacity() <= (3 * buffer.len()).min(20_480));
        }
        assert_eq!((buffer[0], buffer[19_999]), (1, 1000u32 as u8));
    }

    #[test]
    fn spares_stay_within_their_limit() {
        limit_spares(3 * LARGE);
        [(); 9].map(|()| take(LARGE)).into_iter().for_each(recycle);
        assert_eq!(SPARES.with_borrow(|spares| spares.bytes), 3 * LARGE);
    }
}
