//! What comes before AMQP on a client's connection: a PROXY protocol header, then TLS.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use amqplug_core::Peer;
use ppp::{v1, v2};
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;

use super::handle::Listener;
use super::metered::{Account, Metered};
use super::stream::{Stream, Transport};

const V1_LONGEST: usize = 107;
const V2_FIXED_PART: usize = 16;
/// Room for the addresses and for far more extensions than load balancers send.
const V2_LONGEST: usize = 16 * 1024;

/// An accepted socket that belongs to no worker yet.
pub(super) struct Incoming {
    socket: Socket,
    /// None on a Unix socket.
    pub address: Option<SocketAddr>,
    proxied: bool,
    tls: Option<TlsAcceptor>,
}

impl Incoming {
    pub fn new(socket: Socket, address: Option<SocketAddr>, listener: &Listener) -> Self {
        let address = address.map(canonical);
        let trusted = |address: SocketAddr| listener.trusted_proxies.iter().any(|net| net.contains(&address.ip()));
        Self { socket, address, proxied: address.is_some_and(trusted), tls: listener.tls.clone() }
    }

    pub fn needs_handshake(&self) -> bool {
        self.proxied || self.tls.is_some()
    }

    pub fn admit_plain(self) -> io::Result<(Stream, Peer)> {
        Ok((Stream::plain(register(self.socket, self.address)?), Peer { address: self.address, tls: false }))
    }

    /// The caller limits the time.
    pub async fn handshake(self, account: Account) -> io::Result<(Stream, Peer)> {
        let mut peer = Peer { address: self.address, tls: self.tls.is_some() };
        let mut transport = register(self.socket, self.address)?;
        if let (true, Transport::Tcp(stream)) = (self.proxied, &mut transport) {
            peer.address = read_proxy_header(stream).await?.map(canonical).or(peer.address);
        }
        let failed = |error: io::Error| io::Error::new(error.kind(), format!("TLS handshake failed: {error}"));
        let stream = match (self.tls, transport) {
            (None, transport) => Stream::plain(transport),
            (Some(tls), Transport::Tcp(stream)) => {
                let (Metered { stream, .. }, session) =
                    tls.accept(Metered { stream, account }).await.map_err(failed)?.into_inner();
                Stream::encrypted(Transport::Tcp(stream), session)
            }
            (Some(tls), Transport::Unix(stream)) => {
                let (Metered { stream, .. }, session) =
                    tls.accept(Metered { stream, account }).await.map_err(failed)?.into_inner();
                Stream::encrypted(Transport::Unix(stream), session)
            }
        };
        Ok((stream, peer))
    }
}

fn register(socket: Socket, address: Option<SocketAddr>) -> io::Result<Transport> {
    match address {
        Some(_) => TcpStream::from_std(socket.into()).map(Transport::Tcp),
        None => UnixStream::from_std(socket.into()).map(Transport::Unix),
    }
}

/// A dual-stack listener shows an IPv4 peer as `::ffff:a.b.c.d`.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Reads the header and not a byte more. None if it names no client, as in a health check.
async fn read_proxy_header(stream: &mut TcpStream) -> io::Result<Option<SocketAddr>> {
    let mut header = Vec::new();
    // Enough to tell the versions apart, and less than an AMQP client sends before it waits.
    read_more(stream, &mut header, 6).await?;
    if header == b"PROXY " {
        let mut ahead = [0; V1_LONGEST];
        while !header.ends_with(b"\n") {
            if header.len() == V1_LONGEST {
                return Err(bad_header("it is too long"));
            }
            let seen = stream.peek(&mut ahead[header.len()..]).await?;
            let line = ahead[header.len()..][..seen].iter().position(|&byte| byte == b'\n');
            read_more(stream, &mut header, line.map_or(seen.max(1), |end| end + 1)).await?;
        }
        Ok(match v1::Header::try_from(&header[..]).map_err(bad_header)?.addresses {
            v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
            v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
            v1::Addresses::Unknown => None,
        })
    } else if v2::PROTOCOL_PREFIX.starts_with(&header) {
        read_more(stream, &mut header, V2_FIXED_PART - 6).await?;
        let length = usize::from(u16::from_be_bytes([header[14], header[15]]));
        if length > V2_LONGEST {
            return Err(bad_header("it is too long"));
        }
        read_more(stream, &mut header, length).await?;
        // The family and the addresses of a LOCAL header mean nothing, and need not agree.
        if header.strip_prefix(v2::PROTOCOL_PREFIX).is_some_and(|rest| rest[0] == v2::Version::Two | v2::Command::Local)
        {
            return Ok(None);
        }
        let header = v2::Header::try_from(&header[..]).map_err(bad_header)?;
        Ok(match header.addresses {
            v2::Addresses::IPv4(ends) => Some((ends.source_address, ends.source_port).into()),
            v2::Addresses::IPv6(ends) => Some((ends.source_address, ends.source_port).into()),
            _ => None,
        })
    } else {
        Err(bad_header("a trusted address must start with one"))
    }
}

async fn read_more(stream: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>, count: usize) -> io::Result<()> {
    let start = bytes.len();
    bytes.resize(start + count, 0);
    stream.read_exact(&mut bytes[start..]).await.map(drop)
}

fn bad_header(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("bad PROXY protocol header: {cause}"))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    /// The address in the header, and the bytes that are left to read.
    async fn parse(bytes: &[u8], piece: usize) -> io::Result<(Option<String>, Vec<u8>)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let mut sender = TcpStream::connect(listener.local_addr()?).await?;
        sender.set_nodelay(true)?;
        let (mut stream, _) = listener.accept().await?;
        let bytes = bytes.to_vec();
        tokio::spawn(async move {
            for piece in bytes.chunks(piece) {
                sender.write_all(piece).await?;
                tokio::task::yield_now().await;
            }
            io::Result::Ok(())
        });
        let address = read_proxy_header(&mut stream).await?;
        let mut rest = Vec::new();
        stream.read_to_end(&mut rest).await?;
        Ok((address.map(|address| canonical(address).to_string()), rest))
    }

    #[tokio::test]
    async fn a_header_is_read_exactly_however_it_is_split() {
        let v2 = |rest: &[u8]| [v2::PROTOCOL_PREFIX, rest].concat();
        let headers = [
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 1000 5673\r\n".to_vec(), Some("192.0.2.1:1000")),
            (b"PROXY TCP6 ::ffff:192.0.2.1 ::1 1000 5673\r\n".to_vec(), Some("192.0.2.1:1000")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (v2(b"\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\x03\xe8\x16\x29"), Some("192.0.2.1:1000")),
            (v2(b"\x20\0\0\0"), None),
        ];
        for (header, address) in headers {
            for piece in [1, 7, 200] {
                let parsed = parse(&[&header[..], b"AMQP\n"].concat(), piece).await.unwrap();
                assert_eq!(parsed, (address.map(String::from), b"AMQP\n".to_vec()));
            }
        }
    }

    #[tokio::test]
    async fn bad_headers_are_refused() {
        let endless = [&b"PROXY "[..], &[b'x'; 200]].concat();
        let huge = [v2::PROTOCOL_PREFIX, b"\x21\x11\xff\xff"].concat();
        let short_addresses = [v2::PROTOCOL_PREFIX, b"\x21\x11\0\x01\0"].concat();
        for header in [&b"AMQP\0\0\x09\x01"[..], b"PROXY TCP4 a b 1 2\r\n", &endless, &huge, &short_addresses] {
            assert_eq!(parse(header, 300).await.unwrap_err().kind(), ErrorKind::InvalidData, "{header:?}");
        }
        assert_eq!(parse(b"PROXY TCP4 192.", 300).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
