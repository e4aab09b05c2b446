//! Where the control socket is, and who has it when two processes overlap.

use std::cell::Cell;
use std::convert::Infallible;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};

use tokio::time::{Instant, interval_at, sleep};
use tracing::{info, warn};

use super::callers::Callers;
use super::{Connection, Request};
use crate::admin::ACCEPT_PAUSE;
use crate::admin::proxy::Proxy;
use crate::admin::sockets::replace_unix_socket;

/// A successor that took the path may have failed since, or a cleaner may have removed it.
const RECLAIM_EVERY: Duration = Duration::from_secs(2);

/// Where the package's service has it.
pub const SERVICE_PATH: &str = "/run/amqplug/control.sock";

pub struct ControlSocket {
    path: PathBuf,
    is_default: bool,
    listener: Cell<Option<UnixListener>>,
    /// Of the file that this process bound. Its open socket keeps the number from being used again.
    inode: Cell<Option<u64>>,
}

/// Not under XDG_RUNTIME_DIR, which a service and a login shell of the same user disagree on.
fn unchecked_default_path(port: u16) -> PathBuf {
    std::env::temp_dir().join(format!("amqplug-{}/{port}.sock", geteuid().as_raw()))
}

pub fn default_path(port: u16) -> Result<PathBuf> {
    let path = unchecked_default_path(port);
    check_folder(&path)?;
    Ok(path)
}

/// Anyone can make a folder in the temporary one, so a folder found there must be this user's alone.
fn check_folder(socket: &Path) -> Result<()> {
    if let Some(folder) = socket.parent()
        && let Ok(found) = folder.symlink_metadata()
    {
        let private = found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0;
        ensure!(private, "{} is not a folder private to this user", folder.display());
    }
    Ok(())
}

impl ControlSocket {
    /// Only a path that the operator chose is worth failing to start for.
    pub fn open(chosen: Option<PathBuf>, port: u16, take_over: bool) -> Result<Self> {
        let is_default = chosen.is_none();
        let path = chosen.unwrap_or_else(|| unchecked_default_path(port));
        let socket = Self { path, is_default, listener: Cell::new(None), inode: Cell::new(None) };
        let bound = socket.bind(take_over);
        match bound.with_context(|| format!("cannot open the control socket {}", socket.path.display())) {
            Ok(listener) => socket.listener.set(Some(listener)),
            Err(error) if is_default => warn!("{error:#}; serving without it, or set --control-socket"),
            Err(error) => return Err(error),
        }
        Ok(socket)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn bind(&self, take_over: bool) -> Result<UnixListener> {
        if let Some(folder) = self.path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        if self.is_default {
            check_folder(&self.path)?;
        }
        if let Ok(mut other) = Connection::open(&self.path) {
            let status = other.call(&Request::Status, Connection::HANDOVER_TIMEOUT).unwrap_or_default();
            ensure!(take_over || status["state"] == "draining", "another process is using it");
            if let Some(pid) = status["pid"].as_u64() {
                self.set_aside(pid);
            }
        }
        let listener = replace_unix_socket(&self.path)?;
        self.inode.set(self.inode_at_path());
        fs::set_permissions(&self.path, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok(UnixListener::from_std(listener)?)
    }

    /// Gives the socket of the process that is being replaced a second name, by which it can still be reached.
    fn set_aside(&self, pid: u64) {
        let aside = self.path.with_added_extension(pid.to_string());
        remove_old_socket(&aside);
        if let Err(error) = fs::hard_link(&self.path, &aside) {
            warn!(pid, %error, "the old process will not show in the status");
        }
    }

    /// Those that `set_aside` has left, here or in earlier processes.
    pub fn old_sockets(&self) -> Vec<PathBuf> {
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let is_old = |path: &PathBuf| {
            path.file_stem() == self.path.file_name()
                && path.extension().and_then(|pid| pid.to_str()?.parse::<u32>().ok()).is_some()
        };
        let all = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        all.filter(is_old).filter(|path| is_socket(path)).collect()
    }

    fn inode_at_path(&self) -> Option<u64> {
        self.path.symlink_metadata().ok().map(|found| found.ino())
    }

    fn has_path(&self) -> bool {
        self.inode.get().is_some_and(|ours| self.inode_at_path() == Some(ours))
    }

    pub(in crate::admin) async fn serve(&self, proxy: &Rc<Proxy>) -> Infallible {
        let mut listener = self.listener.take();
        let mut callers = Callers::default();
        let mut reclaim = interval_at(Instant::now() + RECLAIM_EVERY, RECLAIM_EVERY);
        loop {
            tokio::select! {
                Some(accepted) = async { Some(listener.as_ref()?.accept().await) } => {
                    match accepted {
                        Ok((stream, _)) if is_trusted(&stream) => {
                            callers.add(stream);
                            // In a burst, requests that have arrived must be read before they count as the oldest.
                            tokio::task::yield_now().await;
                        }
                        Ok(_) => {}
                        Err(_) => sleep(ACCEPT_PAUSE).await,
                    }
                }
                () = callers.advance(proxy) => {}
                _ = reclaim.tick() => {
                    if !proxy.stopping.get() && self.is_abandoned().await && let Ok(again) = self.bind(true) {
                        info!(control = %self.path.display(), "opened the control socket again");
                        listener = Some(again);
                    }
                }
            }
        }
    }

    pub async fn is_taken_over(&self) -> bool {
        !self.has_path() && !self.is_abandoned().await
    }

    async fn is_abandoned(&self) -> bool {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        !self.has_path()
            && UnixStream::connect(&self.path)
                .await
                .is_err_and(|error| matches!(error.kind(), ConnectionRefused | NotFound))
    }
}

fn is_socket(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
}

pub fn remove_old_socket(path: &Path) {
    if is_socket(path) {
        // One that is left behind is found again at the next start.
        let _ = fs::remove_file(path);
    }
}

/// The file's mode says the same, but only from a moment after it is bound.
fn is_trusted(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == 0 || peer.uid() == geteuid().as_raw())
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.has_path() {
            // One that is left behind is replaced at the next start.
            let _ = fs::remove_file(&self.path);
        }
    }
}
