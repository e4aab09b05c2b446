//! The ways in which a call fails.

use std::fmt;

use wasmtime::{FrameInfo, Trap, WasmBacktrace};

use super::stats::Cause;

/// How many calls a backtrace shows.
const MAX_FRAMES: usize = 16;
/// Leaves room for those of a panic.
pub const MAX_WALKED_FRAMES: usize = 2 * MAX_FRAMES;
const MAX_FRAME_NAME_LEN: usize = 200;
/// The starts of the functions that only carry out a panic or an abort.
const PANIC_MACHINERY: [&str; 7] =
    ["__rust", "rust_", "std::panicking", "std::sys", "std::process::abort", "core::panicking", "runtime."];
/// In the panics of the Python and JavaScript runtimes over a value that they cannot convert to its WIT type.
const CONVERSION_PANICS: [&str; 2] = ["on an `Err` value: PyErr", "FromJs {"];

#[derive(Clone, Debug)]
pub struct Fault {
    pub cause: Cause,
    pub text: String,
    /// The guest's functions, innermost first.
    pub backtrace: Vec<String>,
}

impl Fault {
    pub fn new(cause: Cause, text: impl Into<String>) -> Self {
        Self { cause, text: text.into(), backtrace: Vec::new() }
    }

    /// The guest handed over a value that the host cannot use.
    pub fn invalid(what: impl fmt::Display) -> Self {
        Self::new(Cause::Invalid, format!("invalid value: {what}"))
    }

    /// A trap alone says little, and `logged` is the error that the guest logged just before it.
    pub fn add_last_error(&mut self, logged: &str) {
        let is_conversion = CONVERSION_PANICS.iter().any(|sign| logged.contains(sign));
        let cause =
            if is_conversion { "a verdict or another value that it gave the proxy has the wrong type: " } else { "" };
        self.text = format!("{cause}{self} after logging: {logged}");
    }

    /// With one line for each call of its backtrace.
    pub fn in_full(&self) -> String {
        self.backtrace.iter().fold(self.text.clone(), |text, frame| format!("{text}\n  at {frame}"))
    }

    fn without_backtrace(error: &wasmtime::Error) -> Self {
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
            None => {
                let backtrace = error.downcast_ref::<WasmBacktrace>().map(ToString::to_string);
                let causes = error.chain().map(ToString::to_string).filter(|text| Some(text) != backtrace.as_ref());
                Self::invalid(causes.collect::<Vec<_>>().join(": "))
            }
        }
    }
}

impl From<wasmtime::Error> for Fault {
    #[cold]
    fn from(error: wasmtime::Error) -> Self {
        let frames = error.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames);
        let names: Vec<_> = frames.iter().map(frame_name).collect();
        let first = names.iter().position(|name| !PANIC_MACHINERY.iter().any(|start| name.starts_with(start)));
        let backtrace = names.into_iter().skip(first.unwrap_or(0)).take(MAX_FRAMES).collect();
        Self { backtrace, ..Self::without_backtrace(&error) }
    }
}

/// A file that has been stripped has only numbers.
fn frame_name(frame: &FrameInfo) -> String {
    let Some(name) = frame.func_name() else { return format!("function {}", frame.func_index()) };
    let mut name = format!("{:#}", rustc_demangle::demangle(name));
    name.truncate(name.floor_char_boundary(MAX_FRAME_NAME_LEN));
    name
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Fault {}
