//! The ways in which a call fails.

use std::fmt;

use wasmtime::Trap;

use super::stats::Cause;

#[derive(Clone, Debug)]
pub struct Fault {
    pub cause: Cause,
    pub text: String,
}

impl Fault {
    pub fn new(cause: Cause, text: impl Into<String>) -> Self {
        Self { cause, text: text.into() }
    }

    /// The guest handed over a value that the host cannot use.
    pub fn invalid(what: impl fmt::Display) -> Self {
        Self::new(Cause::Invalid, format!("invalid value: {what}"))
    }
}

impl From<wasmtime::Error> for Fault {
    #[cold]
    fn from(error: wasmtime::Error) -> Self {
        if let Some(fault) = error.downcast_ref::<Self>() {
            return fault.clone();
        }
        if let Some(exit) = error.downcast_ref::<wasmtime_wasi::I32Exit>() {
            return Self::new(Cause::Trap, format!("it exited with status {}", exit.0));
        }
        match error.downcast_ref::<Trap>() {
            Some(Trap::StackOverflow) => Self::new(Cause::Stack, "stack overflow"),
            Some(Trap::UnreachableCodeReached) => Self::new(Cause::Trap, "it panicked or aborted (wasm trap)"),
            Some(trap) => Self::new(Cause::Trap, trap.to_string()),
            // What is left are complaints about values at the boundary: too large, out of bounds or not UTF-8.
            None => Self::invalid(format_args!("{error:#}")),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Fault {}
