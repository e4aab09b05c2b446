//! The `verdicts` import.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wasmtime::Result;

use super::Host;
use crate::plugin::bindings::verdicts;
use crate::plugin::convert::span;
use crate::plugin::effects::Wish;
use crate::plugin::fault::Fault;

/// Over all workers, so that another worker's ticket names nothing.
static LAST_TICKET: AtomicU64 = AtomicU64::new(0);

impl Host {
    fn wish(&mut self, wish: Wish) -> Result<()> {
        match self.requests(&[], 0)?.wish.replace(wish) {
            Some(_) => Err(Fault::invalid("an event can be absorbed or deferred only once in a call").into()),
            None => Ok(()),
        }
    }
}

impl verdicts::Host for Host {
    fn absorb(&mut self) -> Result<()> {
        self.wish(Wish::Absorb)
    }

    fn defer(&mut self, timeout: u64) -> Result<u64> {
        let ticket = LAST_TICKET.fetch_add(1, Relaxed) + 1;
        self.wish(Wish::Defer { ticket, timeout: span(timeout) }).map(|()| ticket)
    }

    fn resume(&mut self, ticket: u64, note: Vec<u8>) -> Result<()> {
        self.requests(&note, 0)?.resumes.push((ticket, note));
        Ok(())
    }

    fn resumed(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(self.resumed.clone())
    }

    fn mark(&mut self, note: Vec<u8>, keep: bool) -> Result<()> {
        match self.requests(&note, 0)?.mark.replace((note, keep)) {
            Some(_) => Err(Fault::invalid("a message can be marked only once in a call").into()),
            None => Ok(()),
        }
    }
}
