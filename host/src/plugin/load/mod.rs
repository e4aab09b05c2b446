//! From a file to code that is ready to be instantiated.

pub mod bundled;
mod cache;
mod compile;

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Mode, OFlags};
use sha2::{Digest, Sha256};
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine};

use super::bindings::{PACKAGE, VERSION, World};
use super::deadline::Ticker;
use super::host::{Host, wasi};
use super::spec::Source;
pub use compile::compile_for_parent;

const MAX_FILE_SIZE: u64 = 256 << 20;
const INTERFACES: [&str; 8] =
    ["lifecycle", "clients", "frames", "messages", "screening", "channels", "links", "outages"];

/// A compiled plugin whose imports are all linked.
pub struct Code {
    /// The SHA-256 of its file, in hexadecimal.
    pub digest: String,
    pub exports: Vec<&'static str>,
    pub imports: Vec<String>,
    pub(super) uses_wasi: bool,
    pub(super) linked: InstancePre<Host>,
    pub(super) ticker: Ticker,
}

pub struct Loader {
    linker: Linker<Host>,
    ticker: Ticker,
}

impl Loader {
    pub fn new() -> Result<Self> {
        let engine = engine()?;
        let mut linker = Linker::new(&engine);
        World::add_to_linker::<_, HasSelf<_>>(&mut linker, |host| host).map_err(flatten)?;
        wasi::add_to_linker(&mut linker).map_err(flatten)?;
        Ok(Self { linker, ticker: Ticker::start(engine).context("cannot start the thread that times plugins")? })
    }

    /// Blocks while it compiles, unless the file is one of `known` or in the cache. With
    /// `in_background`, the compiler gives way to other work.
    pub fn load(&self, source: &Source, known: &[Arc<Code>], in_background: bool) -> Result<Arc<Code>> {
        let wasm = match source {
            Source::File(path) => Cow::Owned(read(path).with_context(|| format!("cannot read {}", path.display()))?),
            Source::Bundled(name) => {
                bundled::ALL.iter().find(|plugin| plugin.name == *name).context("not a bundled plugin")?.wasm.into()
            }
        };
        let digest = hex(&Sha256::digest(&wasm));
        if let Some(code) = known.iter().find(|code| code.digest == digest) {
            return Ok(code.clone());
        }
        let component = compile::component(self.linker.engine(), &wasm, &digest, in_background);
        let code = component.and_then(|component| self.link(&component, digest));
        code.map(Arc::new).with_context(|| format!("cannot use {source}"))
    }

    fn link(&self, component: &Component, digest: String) -> Result<Code> {
        let (engine, kind) = (self.linker.engine(), component.component_type());
        let exported = |interface: &&str| component.get_export_index(None, full_name(interface).as_str()).is_some();
        let exports: Vec<_> = INTERFACES.into_iter().filter(exported).collect();
        if !exports.contains(&"lifecycle") {
            let found: Vec<_> = kind.exports(engine).map(|(name, _)| name).take(16).collect();
            let found = if found.is_empty() { "no interface".into() } else { found.join(", ") };
            bail!("it does not export {}, as every plugin must; it exports {found}", full_name("lifecycle"));
        }
        let imports: Vec<_> = kind.imports(engine).map(|(name, _)| name.to_owned()).collect();
        let linked = self.linker.instantiate_pre(component).map_err(flatten).with_context(|| {
            format!("it needs an import that this host lacks, which offers {PACKAGE}@{VERSION} and basic WASI 0.2")
        })?;
        let uses_wasi = imports.iter().any(|name| name.starts_with("wasi:"));
        Ok(Code { digest, exports, imports, uses_wasi, linked, ticker: self.ticker.clone() })
    }
}

fn engine() -> Result<Engine> {
    let mut config = Config::new();
    config.epoch_interruption(true).concurrency_support(false);
    // A fault is reported by its cause alone, so nothing needs to walk or name a guest's frames.
    config.wasm_backtrace_max_frames(None).generate_address_map(false);
    Engine::new(&config).map_err(flatten).context("cannot set up the WebAssembly engine")
}

pub(super) fn full_name(interface: &str) -> String {
    format!("{PACKAGE}/{interface}@{VERSION}")
}

pub(super) fn flatten(error: wasmtime::Error) -> anyhow::Error {
    anyhow!("{error:#}")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What tells one state of a file from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Fingerprint {
    /// None for a bundled plugin or a missing file.
    pub fn of(source: &Source) -> Option<Self> {
        let Source::File(path) = source else { return None };
        path.metadata().ok().as_ref().map(Self::from)
    }
}

impl From<&Metadata> for Fingerprint {
    fn from(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.size(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    // Without NONBLOCK, opening a named pipe would wait for ever.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let before = file.metadata()?;
    ensure!(before.is_file(), "it is not a regular file");
    ensure!(before.len() <= MAX_FILE_SIZE, "it is larger than {} MiB", MAX_FILE_SIZE >> 20);
    let mut wasm = Vec::with_capacity(before.len() as usize);
    (&file).take(MAX_FILE_SIZE).read_to_end(&mut wasm)?;
    ensure!(Fingerprint::from(&file.metadata()?) == Fingerprint::from(&before), "it is still being written");
    Ok(wasm)
}
