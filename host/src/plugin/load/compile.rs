//! Compiling, in a child process. A large guest takes hundreds of megabytes and a pool of threads
//! to compile; this way the proxy keeps neither, and survives a compiler that crashes.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Resource, Rlimit};
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wasmtime::Engine;
use wasmtime::component::Component;
use wit_component::ComponentEncoder;

use super::cache::Entry;
use super::{engine, flatten};

/// What the child's output starts with.
const COMPILED: &[u8] = b"amqplug compiled\n";
const REFUSED: &[u8] = b"amqplug refused\n";
/// Some twenty times what the largest known guests take.
const MAX_CPU_SECONDS: u64 = 600;

pub fn component(engine: &Engine, wasm: &[u8], digest: &str, in_background: bool) -> Result<Component> {
    ensure!(!wasm.is_empty(), "the file is empty");
    ensure!(wasm.starts_with(b"\0asm"), "it is not a WebAssembly binary");
    let entry = Entry::compiled(engine, digest);
    if let Some(component) = entry.as_ref().and_then(Entry::read).and_then(|code| deserialize(engine, &code).ok()) {
        return Ok(component);
    }
    let from_child = in_child(wasm, in_background)?.and_then(|code| Some((deserialize(engine, &code).ok()?, code)));
    let (component, code) = match from_child {
        Some(compiled) => compiled,
        None => {
            tracing::debug!("cannot compile in a child process; compiling in this one");
            let code = compile(engine, wasm)?;
            (deserialize(engine, &code)?, code)
        }
    };
    if let Some(entry) = entry {
        entry.write(&code);
    }
    Ok(component)
}

#[allow(unsafe_code)]
fn deserialize(engine: &Engine, code: &[u8]) -> Result<Component> {
    // SAFETY: wasmtime runs `code` unchecked, so it must be wasmtime's own output. It comes from
    // `compile`, here or in a child that runs this same binary, or from a cache entry that only
    // this user can have written and whose checksum matched. Compiling on every start instead
    // would cost 13 s for a Python guest.
    unsafe { Component::deserialize(engine, code) }.map_err(flatten)
}

fn compile(engine: &Engine, wasm: &[u8]) -> Result<Vec<u8>> {
    let is_core_module = wasm.get(4..8) == Some(&[1, 0, 0, 0]);
    let wrapped = is_core_module.then(|| wrap(wasm)).transpose();
    let wrapped = wrapped.context("it is a core module that is damaged or was not built against the WIT")?;
    let code = engine.precompile_component(wrapped.as_deref().unwrap_or(wasm));
    code.map_err(flatten).context("it is not a valid WebAssembly component")
}

/// The adapter is left out of a module that imports nothing from WASI preview 1.
fn wrap(module: &[u8]) -> Result<Vec<u8>> {
    ComponentEncoder::default()
        .module(module)?
        .adapter(WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER)?
        .encode()
}

/// None if no child could be run, as under a profiler or a strict sandbox.
fn in_child(wasm: &[u8], in_background: bool) -> Result<Option<Vec<u8>>> {
    // The link in /proc is this very binary, even after an upgrade has replaced its file.
    let program = if cfg!(target_os = "linux") { Ok(PathBuf::from("/proc/self/exe")) } else { std::env::current_exe() };
    let child = program.and_then(|program| {
        Command::new(program)
            .arg0("amqplug")
            .args(["plugin", "compile"])
            .args(in_background.then_some("--background"))
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
    });
    let Ok(mut child) = child else { return Ok(None) };
    // The child reads all of its input before it writes. If it dies first, its status says so.
    let _ = child.stdin.take().map(|mut input| input.write_all(wasm));
    let mut output = child.wait_with_output().context("cannot hear from the compiler")?;
    if output.status.code().is_none() {
        bail!("the compiler was stopped ({}); it may have run out of memory or time", output.status);
    }
    if let Some(reason) = output.stdout.strip_prefix(REFUSED) {
        return Err(anyhow!("{}", String::from_utf8_lossy(reason)));
    }
    Ok((output.status.success() && output.stdout.starts_with(COMPILED))
        .then(|| output.stdout.split_off(COMPILED.len())))
}

/// The child's side: a plugin on standard input, its code or the reason on standard output.
pub fn compile_for_parent(in_background: bool) -> Result<()> {
    // Best effort: the compiler works without them.
    if in_background {
        let _ = rustix::process::nice(5);
    }
    let limit = Some(MAX_CPU_SECONDS);
    let _ = rustix::process::setrlimit(Resource::Cpu, Rlimit { current: limit, maximum: limit });
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));

    let mut wasm = Vec::new();
    io::stdin().read_to_end(&mut wasm)?;
    let engine = engine()?;
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| compile(&engine, &wasm)));
    let (mark, body) = match outcome.unwrap_or_else(|_| Err(anyhow!("it crashed the compiler"))) {
        Ok(code) => (COMPILED, code),
        Err(error) => (REFUSED, format!("{error:#}").into_bytes()),
    };
    let mut output = io::stdout().lock();
    output.write_all(mark)?;
    output.write_all(&body)?;
    Ok(output.flush()?)
}
