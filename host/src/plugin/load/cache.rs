//! Compiled code and fetched plugins on disk. The code will be run unchecked, so the folder must be
//! this user's alone. Whatever goes wrong here costs a compilation or a download and nothing else.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use sha2::{Digest, Sha256};
use wasmtime::Engine;

use super::hex;

const FETCHED: &str = ".fetched";
const MAX_ENTRIES: usize = 128;
const MAX_TOTAL_SIZE: u64 = 1 << 30;

/// A file that holds the code, then a checksum of its own name and the code.
pub struct Entry {
    folder: PathBuf,
    name: String,
    /// Each kind has the bounds to itself, so that many builds cannot push out what a restart needs.
    suffix: &'static str,
}

impl Entry {
    /// The place for the code of the plugin file with this digest, if there is a private folder.
    pub fn compiled(engine: &Engine, digest: &str) -> Option<Self> {
        let mut build = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), engine.precompile_compatibility_hash()).hash(&mut build);
        Self::find(&format!("{digest}-{:016x}", build.finish()), ".compiled")
    }

    pub fn fetched(key: &str) -> Option<Self> {
        Self::find(key, FETCHED)
    }

    fn find(key: &str, suffix: &'static str) -> Option<Self> {
        static WARNED: Once = Once::new();
        let Some(folder) = base_folder().map(|base| base.join("amqplug")) else {
            if suffix == FETCHED {
                WARNED.call_once(|| {
                    tracing::warn!("fetched plugins are not cached: set CACHE_DIRECTORY, XDG_CACHE_HOME or HOME")
                });
            }
            return None;
        };
        if let Err(error) = prepare(&folder) {
            WARNED.call_once(|| tracing::warn!("plugins are not cached in {}: {error}", folder.display()));
            return None;
        }
        Some(Self { folder, name: format!("{key}{suffix}"), suffix })
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(self.folder.join(&self.name), flags, Mode::empty()).ok()?);
        // The open file is checked too, in case its folder was exchanged after the first check.
        file.metadata().ok().filter(|about| about.is_file() && is_private(about) && about.len() <= MAX_TOTAL_SIZE)?;
        let mut code = Vec::new();
        file.read_to_end(&mut code).ok()?;
        let checksum = code.split_off(code.len().checked_sub(2 * Sha256::output_size())?);
        // Marks it as recently used.
        let _ = file.set_modified(SystemTime::now());
        (checksum == self.checksum(&code).as_bytes()).then_some(code)
    }

    pub fn write(&self, code: &[u8]) {
        let written = tempfile::Builder::new().suffix(self.suffix).tempfile_in(&self.folder).and_then(|mut file| {
            file.write_all(code)?;
            file.write_all(self.checksum(code).as_bytes())?;
            file.persist(self.folder.join(&self.name))?;
            self.evict()
        });
        if let Err(error) = written {
            tracing::warn!("cannot cache a plugin in {}: {error}", self.folder.display());
        }
    }

    fn checksum(&self, code: &[u8]) -> String {
        hex(&Sha256::new().chain_update(&self.name).chain_update(code).finalize())
    }

    /// Removes the entries that were used longest ago.
    fn evict(&self) -> io::Result<()> {
        let ours = fs::read_dir(&self.folder)?
            .flatten()
            .filter(|file| file.file_name().to_string_lossy().ends_with(self.suffix));
        let mut entries: Vec<_> = ours.filter_map(|file| Some((file.path(), file.metadata().ok()?))).collect();
        entries.sort_by_key(|(_, about)| std::cmp::Reverse(about.modified().ok()));
        let mut total = 0;
        for (rank, (path, about)) in entries.iter().enumerate() {
            total += about.len();
            if rank >= MAX_ENTRIES || total > MAX_TOTAL_SIZE {
                // Another proxy may have removed it first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn base_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    variable("CACHE_DIRECTORY")
        .or_else(|| variable("XDG_CACHE_HOME"))
        .or_else(|| Some(variable("HOME")?.join(".cache")))
}

fn prepare(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    if is_private(&folder.metadata()?) { Ok(()) } else { Err(io::Error::other("other users have access to it")) }
}

fn is_private(about: &Metadata) -> bool {
    about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o077 == 0
}
