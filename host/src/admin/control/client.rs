//! The caller's end of the control socket. It blocks.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::Value;

use super::{Reply, Request};

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    /// How long a process that is starting waits for another.
    pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

    pub fn open(path: &Path) -> io::Result<Self> {
        UnixStream::connect(path).map(|stream| Self(BufReader::new(stream)))
    }

    pub fn call(&mut self, request: &Request, timeout: Duration) -> Result<Value> {
        self.send(request, timeout)?;
        let reply = self.next_reply()?.context("the proxy closed the control socket without an answer")?;
        // What a tap sends later may be any time in coming.
        let _ = self.0.get_ref().set_read_timeout(None);
        Ok(reply)
    }

    fn send(&mut self, request: &Request, timeout: Duration) -> Result<()> {
        let stream = self.0.get_mut();
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        let line = serde_json::to_string(request)? + "\n";
        stream
            .write_all(line.as_bytes())
            .map_err(|error| anyhow::anyhow!("the proxy did not take the request: {error}"))
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn into_reader(self) -> impl BufRead {
        self.0
    }

    /// None once the proxy has hung up.
    pub fn next_reply(&mut self) -> Result<Option<Value>> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Ok(_) if !line.ends_with('\n') => return Ok(None),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("the proxy did not answer in time"),
            Err(error) => return Err(error.into()),
        }
        match serde_json::from_str(&line).context("what answers on the control socket is not amqplug")? {
            Reply::Ok(value) => Ok(Some(value)),
            Reply::Error(message) => bail!(message),
        }
    }
}

/// The socket on which the process behind `control` listens at `address`, if there is one.
pub fn ask_for_socket(control: &Path, address: &str) -> Option<OwnedFd> {
    let mut connection = Connection::open(control).ok()?;
    connection.send(&Request::Socket(address.into()), Connection::HANDOVER_TIMEOUT).ok()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    recvmsg(connection.0.get_ref(), &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::empty()).ok()?;
    let socket = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
        _ => None,
    })?;
    fcntl_setfd(&socket, FdFlags::CLOEXEC).ok()?;
    Some(socket)
}
