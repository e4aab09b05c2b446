//! Connections to brokers.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use amqplug_core::Upstream;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::stream::{Stream, Transport, tune_tcp};

/// How long one address has to itself before the next is tried as well (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// A lookup takes a thread and cannot be cancelled, so a resolver that hangs must not collect them.
static LOOKUPS: Semaphore = Semaphore::const_new(16);

pub struct Target {
    pub upstream: Arc<Upstream>,
    pub host: String,
    pub port: u16,
    pub tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

pub struct Dialer {
    pub targets: Vec<Target>,
}

pub(super) struct Dialled {
    pub stream: Stream,
    pub local: Option<SocketAddr>,
}

impl Dialer {
    /// Succeeds if the broker answers a protocol header with connection.start.
    pub async fn probe(&self, upstream: &Arc<Upstream>) -> io::Result<()> {
        let target = self.target(upstream)?;
        let probe = async {
            let stream = target.connect().await?;
            match &target.tls {
                Some(tls) => expect_start(secure(stream, tls).await?).await,
                None => expect_start(stream).await,
            }
        };
        timeout(PROBE_TIMEOUT, probe).await.map_err(|_| io::Error::new(ErrorKind::TimedOut, "no answer"))?
    }

    /// The caller limits the time.
    pub(super) async fn dial(&self, upstream: &Arc<Upstream>) -> io::Result<Dialled> {
        let target = self.target(upstream)?;
        let stream = target.connect().await?;
        let local = stream.local_addr().ok();
        let stream = match &target.tls {
            Some(tls) => {
                let (stream, session) = secure(stream, tls).await?.into_inner();
                Stream::encrypted(Transport::Tcp(stream), session)
            }
            None => Stream::plain(Transport::Tcp(stream)),
        };
        Ok(Dialled { stream, local })
    }

    fn target(&self, upstream: &Arc<Upstream>) -> io::Result<&Target> {
        let target = self.targets.iter().find(|target| Arc::ptr_eq(&target.upstream, upstream));
        target.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "no longer among the configured upstreams"))
    }
}

impl Target {
    async fn connect(&self) -> io::Result<TcpStream> {
        let stream = match self.host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => TcpStream::connect((address, self.port)).await?,
            Err(_) => connect_to_any(self.resolve().await?).await?,
        };
        tune_tcp(&SockRef::from(&stream))?;
        Ok(stream)
    }

    async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let permit = LOOKUPS.acquire().await.map_err(io::Error::other)?;
        let name = (self.host.clone(), self.port);
        let found = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            name.to_socket_addrs()
        });
        let found = found.await?.map_err(|error| explained(&format!("cannot resolve {}", self.host), &error))?;
        Ok(found.collect())
    }
}

async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut untried = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut failures = Vec::new();
    let mut kind = ErrorKind::NotFound;
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(async move { (address, TcpStream::connect(address).await) });
        }
        match timeout(ATTEMPT_DELAY, attempts.join_next()).await {
            Err(_still_trying) => {}
            Ok(Some(attempt)) => match attempt? {
                (_, Ok(stream)) => return Ok(stream),
                (address, Err(error)) => {
                    kind = error.kind();
                    failures.push(format!("{error} at {}", address.ip()));
                }
            },
            Ok(None) if failures.is_empty() => return Err(io::Error::new(kind, "the name has no address")),
            Ok(None) => return Err(io::Error::new(kind, failures.join("; "))),
        }
    }
}

async fn secure(
    stream: TcpStream,
    (config, name): &(Arc<ClientConfig>, ServerName<'static>),
) -> io::Result<TlsStream<TcpStream>> {
    let handshake = TlsConnector::from(config.clone()).connect(name.clone(), stream);
    handshake.await.map_err(|error| explained("TLS handshake failed", &error))
}

async fn expect_start(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    stream.write_all(b"AMQP\0\0\x09\x01").await?;
    stream.flush().await?;
    let mut start = [0; 11];
    stream.read_exact(&mut start).await.map_err(|error| explained("no AMQP 0-9-1 greeting", &error))?;
    match start {
        // A method frame on channel 0, of any length, that holds connection.start.
        [1, 0, 0, _, _, _, _, 0, 10, 0, 10] => Ok(()),
        _ => Err(io::Error::new(ErrorKind::InvalidData, "the answer is not an AMQP 0-9-1 greeting")),
    }
}

fn explained(what: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};
    use tokio::net::TcpListener;

    use super::*;

    fn bound() -> (Socket, SocketAddr) {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        (socket, address)
    }

    #[tokio::test]
    async fn addresses_that_refuse_or_stay_silent_are_passed_over() {
        let (_unlistening, refusing) = bound();
        // Linux ignores a connect to a socket whose backlog is full.
        let (full, silent) = bound();
        full.listen(0).unwrap();
        let _filler = TcpStream::connect(silent).await.unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let live = listener.local_addr().unwrap();

        let stream = connect_to_any(vec![refusing, silent, live]).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), live);

        let error = connect_to_any(vec![refusing]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert!(error.to_string().contains("127.0.0.1"), "{error}");
    }

    #[tokio::test]
    async fn only_connection_start_passes_a_probe() {
        let answers: [(&[u8], bool); 3] = [
            (b"\x01\0\0\0\0\x01\xf0\0\x0a\0\x0a", true),
            (b"HTTP/1.1 400 Bad Request\r\n", false),
            (b"AMQP\0\x01\0\0", false),
        ];
        for (answer, passes) in answers {
            let (ours, mut theirs) = tokio::io::duplex(64);
            theirs.write_all(answer).await.unwrap();
            theirs.shutdown().await.unwrap();
            assert_eq!(expect_start(ours).await.is_ok(), passes, "{answer:?}");
        }
    }
}
