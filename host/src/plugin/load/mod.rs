//! From a file to code that is ready to be instantiated.

pub mod bundled;
mod cache;
mod compile;
mod remote;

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
use super::fault::MAX_WALKED_FRAMES;
use super::host::{Host, wasi};
use super::source::{Pin, Source};
use super::spec::PluginSpec;
pub use compile::compile_for_parent;

const MAX_FILE_SIZE: u64 = 256 << 20;
const INTERFACES: [&str; 11] = [
    "lifecycle",
    "clients",
    "frames",
    "messages",
    "screening",
    "batches",
    "channels",
    "links",
    "outages",
    "outcomes",
    "results",
];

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

impl Code {
    /// In any version, since the linker takes those that are compatible.
    pub fn imports_interface(&self, interface: &str) -> bool {
        let short =
            |name: &'_ String| Some(name.strip_prefix(PACKAGE)?.strip_prefix('/')?.split('@').next()? == interface);
        self.imports.iter().any(|name| short(name) == Some(true))
    }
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
    pub fn load(&self, spec: &PluginSpec, known: &[Arc<Code>], in_background: bool) -> Result<Arc<Code>> {
        let (source, wasm) = (&spec.source, read(spec)?);
        let digest = digest(&wasm);
        if let Some(pin) = &spec.sha256 {
            check_pin(pin, &digest).with_context(|| format!("cannot use {source}"))?;
        }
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

fn read(spec: &PluginSpec) -> Result<Cow<'static, [u8]>> {
    let source = &spec.source;
    Ok(match source {
        Source::Bundled(name) => {
            bundled::ALL.iter().find(|plugin| plugin.name == *name).context("not a bundled plugin")?.wasm.into()
        }
        Source::File(path) => read_file(path, MAX_FILE_SIZE).with_context(|| format!("cannot read {source}"))?.into(),
        Source::Remote(url) => {
            let pin = spec.sha256.as_ref().context("an address needs sha256")?;
            remote::read(url, pin, spec.credentials.as_ref()).with_context(|| format!("cannot fetch {source}"))?.into()
        }
    })
}

/// The digest of what a load would find now. It fetches nothing.
pub fn current_digest(spec: &PluginSpec) -> Option<String> {
    match &spec.sha256 {
        Some(pin) => Some(pin.as_str().into()),
        None => read(spec).ok().map(|wasm| digest(&wasm)),
    }
}

fn check_pin(pin: &Pin, digest: &str) -> Result<()> {
    ensure!(pin.as_str() == digest, "its SHA-256 is {digest}, not the pinned {}", pin.as_str());
    Ok(())
}

fn digest(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn engine() -> Result<Engine> {
    let mut config = Config::new();
    config.epoch_interruption(true).concurrency_support(false);
    // A backtrace names functions and no lines.
    config.wasm_backtrace_max_frames(std::num::NonZero::new(MAX_WALKED_FRAMES)).generate_address_map(false);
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
    /// None for what is not a file here.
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

pub(super) fn read_file(path: &Path, most: u64) -> Result<Vec<u8>> {
    // Without NONBLOCK, opening a named pipe would wait for ever.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let before = file.metadata()?;
    ensure!(before.is_file(), "it is not a regular file");
    ensure!(before.len() <= most, "it is larger than {} MiB", most >> 20);
    let mut bytes = Vec::with_capacity(before.len() as usize);
    (&file).take(most).read_to_end(&mut bytes)?;
    ensure!(Fingerprint::from(&file.metadata()?) == Fingerprint::from(&before), "it is still being written");
    Ok(bytes)
}
