//! The cap on an instance's memory, over all of its linear memories and tables.

use bytesize::ByteSize;
use wasmtime::{ResourceLimiter, Result};

use crate::plugin::fault::Fault;
use crate::plugin::stats::Cause;

pub struct Budget {
    cap: u64,
    used: u64,
}

impl Budget {
    pub fn new(cap: u64) -> Self {
        Self { cap, used: 0 }
    }

    /// Traps at the cap. A guest that was merely told no would abort, and hide the cause.
    fn grow(&mut self, bytes: usize) -> Result<bool> {
        self.used = self.used.saturating_add(bytes as u64);
        if self.used > self.cap {
            return Err(Fault::new(Cause::Memory, format!("it passed its memory cap of {}", ByteSize(self.cap))).into());
        }
        Ok(true)
    }
}

impl ResourceLimiter for Budget {
    fn memory_growing(&mut self, current: usize, desired: usize, _maximum: Option<usize>) -> Result<bool> {
        self.grow(desired.saturating_sub(current))
    }

    fn table_growing(&mut self, current: usize, desired: usize, _maximum: Option<usize>) -> Result<bool> {
        self.grow(desired.saturating_sub(current).saturating_mul(size_of::<usize>()))
    }

    /// Each reserves 4 GiB of address space.
    fn memories(&self) -> usize {
        16
    }

    fn instances(&self) -> usize {
        1000
    }

    fn tables(&self) -> usize {
        1000
    }
}
