//! Listening sockets: bound afresh, kept over a reload, or shared by the process being replaced.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::{control, tls};
use crate::config::{Address, Config};
use crate::net::{Listener, ListeningSocket};

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65535;

/// The sockets behind one configured address.
pub struct Bound {
    pub address: Address,
    /// Each with the address that it really has.
    pub sockets: Vec<(Address, Arc<ListeningSocket>)>,
    /// Another process listens on these sockets too.
    shared: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Listening {
    pub bound: Vec<Arc<Bound>>,
    pub listeners: Vec<Listener>,
}

#[derive(Clone, Copy, Default)]
pub struct BindOptions<'a> {
    pub reuse_port: bool,
    /// The control socket of a process that may have this address already.
    pub predecessor: Option<&'a Path>,
    pub only_v6: bool,
    /// This process's sockets that a reload would otherwise close.
    pub outgoing: &'a [Arc<Bound>],
}

impl Listening {
    pub fn new(config: &Config, earlier: &[Arc<Bound>], predecessor: Option<&Path>) -> Result<Self> {
        let mut listening = Self::default();
        let is_outgoing = |bound: &&Arc<Bound>| config.listeners.iter().all(|listen| listen.address != bound.address);
        let outgoing = &earlier.iter().filter(is_outgoing).cloned().collect::<Vec<_>>();
        let mut earlier = earlier.to_vec();
        for listen in &config.listeners {
            let tls = listen.tls.as_ref().map(tls::toward_clients).transpose()?;
            let bound = match earlier.iter().position(|bound| bound.address == listen.address) {
                Some(index) => earlier.remove(index),
                None => {
                    let only_v6 = has_ipv4_listener(config, &listen.address);
                    let options = BindOptions { reuse_port: listen.reuse_port, predecessor, only_v6, outgoing };
                    Arc::new(Bound::new(&listen.address, options)?)
                }
            };
            listening.listeners.extend(bound.sockets.iter().map(|(_, socket)| Listener {
                socket: socket.clone(),
                tls: tls.clone(),
                trusted_proxies: listen.trusted_proxies.as_slice().into(),
            }));
            listening.bound.push(bound);
        }
        Ok(listening)
    }

    /// The first TCP port.
    pub fn port(&self) -> Option<u16> {
        self.bound.iter().find_map(|bound| bound.port())
    }

    pub fn names(&self) -> Vec<String> {
        self.bound.iter().flat_map(|bound| bound.names()).collect()
    }
}

/// `::` serves IPv4 as well, unless another listener does that on its port.
fn has_ipv4_listener(config: &Config, address: &Address) -> bool {
    let is_ipv4_on_port = |other: &Address| match (address, other) {
        (Address::Tcp { port, .. }, Address::Tcp { host, port: other_port }) => {
            port == other_port && !host.contains(':')
        }
        _ => false,
    };
    config.listeners.iter().any(|listen| is_ipv4_on_port(&listen.address))
}

impl Bound {
    pub fn new(address: &Address, options: BindOptions) -> Result<Self> {
        let mut bound = Self { address: address.clone(), sockets: Vec::new(), shared: AtomicBool::new(false) };
        match address {
            Address::Tcp { host, port } => bound.open_tcp(host, *port, options),
            Address::Unix(path) => bound.open_unix(path, options),
        }
        .with_context(|| format!("cannot listen on {address}"))?;
        Ok(bound)
    }

    pub fn names(&self) -> Vec<String> {
        self.sockets.iter().map(|(address, _)| address.to_string()).collect()
    }

    pub fn port(&self) -> Option<u16> {
        match self.sockets.first()? {
            (Address::Tcp { port, .. }, _) => Some(*port),
            (Address::Unix(_), _) => None,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    /// The socket called `name`, for a successor.
    pub fn share(&self, name: &str) -> Option<BorrowedFd<'_>> {
        let (_, socket) = self.sockets.iter().find(|(address, _)| address.to_string() == name)?;
        self.shared.store(true, Relaxed);
        Some(socket.as_fd())
    }

    /// With SO_REUSEPORT alone each process has a queue of its own, and the connections that wait in
    /// the old one's are reset when it closes. One socket in both processes loses none.
    fn inherit(&self, address: &Address, options: BindOptions) -> Option<Socket> {
        let predecessor = options.predecessor.filter(|_| options.reuse_port)?;
        let socket = control::ask_for_socket(predecessor, &address.to_string())?;
        tracing::info!(%address, "sharing a listener with the running process");
        Some(socket.into())
    }

    fn open_tcp(&mut self, host: &str, mut port: u16, options: BindOptions) -> Result<()> {
        let mut candidates: Vec<SocketAddr> = if host.eq_ignore_ascii_case("localhost") {
            vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
        } else {
            (host, port).to_socket_addrs()?.collect()
        };
        candidates.sort();
        candidates.dedup();
        let mut absent = io::Error::other("the name has no address");
        for mut candidate in candidates {
            candidate.set_port(port);
            let named = |port| Address::Tcp { host: candidate.ip().to_string(), port };
            let mut own = options.outgoing.iter().flat_map(|bound| &bound.sockets);
            if let Some(kept) = own.find(|(address, _)| *address == named(port)) {
                self.sockets.push(kept.clone());
                continue;
            }
            let opened = self.inherit(&named(port), options).map_or_else(|| bind_tcp(candidate, options), Ok);
            let socket = match opened {
                Ok(socket) => TcpListener::from(socket),
                // A name may stand for an IPv6 address on a machine without IPv6.
                Err(error)
                    if matches!(Errno::from_io_error(&error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)) =>
                {
                    absent = error;
                    continue;
                }
                Err(error)
                    if error.kind() == io::ErrorKind::AddrInUse
                        && options.outgoing.iter().any(|bound| bound.port() == Some(port)) =>
                {
                    bail!("it overlaps the address that the proxy has on this port, so the change needs a restart");
                }
                Err(error) => return Err(error.into()),
            };
            socket.set_nonblocking(true)?;
            port = socket.local_addr()?.port();
            self.sockets.push((named(port), Arc::new(ListeningSocket::Tcp(socket))));
        }
        if self.sockets.is_empty() { Err(absent.into()) } else { Ok(()) }
    }

    fn open_unix(&mut self, path: &Path, options: BindOptions) -> Result<()> {
        let socket = match self.inherit(&self.address, options) {
            Some(socket) => {
                self.shared.store(true, Relaxed);
                std::os::fd::OwnedFd::from(socket).into()
            }
            None => {
                ensure!(UnixStream::connect(path).is_err(), "another process is listening there");
                replace_unix_socket(path)?
            }
        };
        socket.set_nonblocking(true)?;
        self.sockets.push((Address::Unix(PathBuf::from(path)), Arc::new(ListeningSocket::Unix(socket))));
        Ok(())
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Some((Address::Unix(path), _)) = self.sockets.first().filter(|_| !self.is_shared()) {
            // One that is left behind is replaced at the next start.
            let _ = std::fs::remove_file(path);
        }
    }
}

fn bind_tcp(address: SocketAddr, options: BindOptions) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if options.reuse_port {
        socket.set_reuse_port(true)?;
    }
    if address.is_ipv6() {
        socket.set_only_v6(options.only_v6)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Binds `path` in place of any socket there, but never in place of another kind of file.
pub fn replace_unix_socket(path: &Path) -> Result<UnixListener> {
    match path.symlink_metadata() {
        Ok(found) if found.file_type().is_socket() => std::fs::remove_file(path)?,
        Ok(_) => bail!("a file that is not a socket has that name"),
        Err(_) => {}
    }
    Ok(UnixListener::bind(path)?)
}
