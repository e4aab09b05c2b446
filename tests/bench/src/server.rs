//! A loopback server with a thread for each connection, which lasts as long as the process.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::Result;

const BACKLOG: i32 = 4096;
const STACK_SIZE: usize = 128 * 1024;

pub struct Server {
    pub port: u16,
    /// Each connection's thread holds a clone.
    presence: Arc<()>,
}

impl Server {
    pub fn start(serve: impl Fn(TcpStream) -> Result<()> + Clone + Send + 'static) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        rustix::net::listen(&listener, BACKLOG)?;
        let server = Self { port: listener.local_addr()?.port(), presence: Arc::default() };
        let presence = Arc::downgrade(&server.presence);
        thread::spawn(move || -> Result<()> {
            loop {
                let (socket, _) = listener.accept().inspect_err(|error| eprintln!("cannot accept: {error}"))?;
                let (serve, presence) = (serve.clone(), presence.upgrade());
                // A connection that fails is reported by the client that it fails.
                thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
                    let _presence = presence;
                    socket.set_nodelay(true)?;
                    serve(socket)
                })?;
            }
        });
        Ok(server)
    }

    pub fn connections(&self) -> usize {
        Arc::strong_count(&self.presence) - 1
    }
}
