//! Reusable byte buffers, and a count of what this worker holds in them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::BytesMut;

/// Enough for a few replies, so that a burst of heartbeats to many clients costs little.
const SMALL: usize = 2048;
/// One frame of RabbitMQ's default frame_max, with the slack that the broker allows.
pub const LARGE: usize = 128 * 1024 + 8;
/// Of each size. Fresh memory costs a page fault every 4 KiB, several times the cost of copying
/// into it, so the spares cover a few messages of 10 MB.
const MOST_SPARES: usize = 256;
/// What `trim` leaves.
const FEW_SPARES: usize = 4;

thread_local! {
    static SPARES: RefCell<[Vec<BytesMut>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
    static HELD: Cell<usize> = const { Cell::new(0) };
}

/// An empty buffer with room for `need` bytes.
pub fn take(need: usize) -> BytesMut {
    let (shelf, size) = match need {
        0..=SMALL => (0, SMALL),
        _ if need <= LARGE => (1, LARGE),
        _ => return BytesMut::with_capacity(need),
    };
    SPARES.with_borrow_mut(|spares| spares[shelf].pop()).unwrap_or_else(|| BytesMut::with_capacity(size))
}

/// Like `take`, for a buffer that may be kept for long and so should not be much too large.
pub fn take_snug(need: usize) -> BytesMut {
    if need < LARGE / 8 { BytesMut::with_capacity(need) } else { take(need) }
}

pub fn recycle(mut buffer: BytesMut) {
    let shelf = match buffer.capacity() {
        SMALL => 0,
        LARGE => 1,
        _ => return,
    };
    buffer.clear();
    SPARES.with_borrow_mut(|spares| {
        if spares[shelf].len() < MOST_SPARES {
            spares[shelf].push(buffer);
        }
    });
}

pub fn has_surplus() -> bool {
    SPARES.with_borrow(|spares| spares[1].len() > FEW_SPARES)
}

/// Frees half of the large spares.
pub fn trim() {
    SPARES.with_borrow_mut(|[_, large]| large.truncate(FEW_SPARES.max(large.len() / 2)));
}

/// The sum of this thread's charges.
pub fn held() -> usize {
    HELD.get()
}

/// Lets the simulator run several workers on one thread.
#[cfg(test)]
pub fn swap_held(bytes: usize) -> usize {
    HELD.replace(bytes)
}

/// Bytes that count toward `limits.buffer_total` until this is dropped.
#[derive(Debug, Default)]
pub struct Charge(usize);

impl Charge {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        HELD.set((HELD.get() + bytes).saturating_sub(self.0));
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

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Bytes waiting for a socket. It holds no buffer while it is empty.
#[derive(Default)]
pub struct Outbox {
    chunks: VecDeque<BytesMut>,
    /// How much of the first chunk has been sent.
    offset: usize,
    len: Charge,
}

impl Outbox {
    #[inline]
    pub fn len(&self) -> usize {
        self.len.bytes()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Lets `fill` append to a buffer that has room for `need` bytes.
    #[inline(always)]
    pub fn write(&mut self, need: usize, fill: impl FnOnce(&mut BytesMut)) {
        if self.chunks.back().is_none_or(|last| last.capacity() - last.len() < need) {
            self.chunks.push_back(take(if self.chunks.is_empty() { need } else { need.max(LARGE) }));
        }
        if let Some(last) = self.chunks.back_mut() {
            let before = last.len();
            fill(last);
            self.len.add(last.len() - before);
        }
    }

    /// Appends a buffer without copying it.
    pub fn adopt(&mut self, chunk: BytesMut) {
        self.len.add(chunk.len());
        self.chunks.push_back(chunk);
    }

    pub fn slices<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let mut skip = self.offset;
        for (slice, chunk) in slices.iter_mut().zip(&self.chunks) {
            *slice = IoSlice::new(&chunk[std::mem::take(&mut skip)..]);
        }
        slices.len().min(self.chunks.len())
    }

    pub fn consume(&mut self, count: usize) {
        let count = count.min(self.len());
        self.len.remove(count);
        self.offset += count;
        while let Some(sent) = self.chunks.pop_front_if(|first| first.len() <= self.offset) {
            self.offset -= sent.len();
            recycle(sent);
        }
    }

    pub fn clear(&mut self) {
        self.consume(self.len());
    }
}
