//! `/healthz`, `/readyz`, `/metrics`, and the way to the console.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::proxy::Proxy;
use super::{ACCEPT_PAUSE, console};
use crate::net::ListeningSocket;

/// One more connection ends the oldest, so that idle ones cannot shut out a health check.
const MOST_CONNECTIONS: usize = 128;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
const LARGEST_REQUEST: usize = 32 * 1024;
pub const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

pub type Reply = Response<Full<Bytes>>;

/// Serves until the returned tasks are dropped.
pub fn serve(proxy: &Rc<Proxy>) -> std::io::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    let open = Rc::default();
    for (_, socket) in proxy.http.borrow().iter().flat_map(|bound| &bound.sockets) {
        if let ListeningSocket::Tcp(socket) = &**socket {
            tasks.spawn_local(accept(TcpListener::from_std(socket.try_clone()?)?, proxy.clone(), Rc::clone(&open)));
        }
    }
    Ok(tasks)
}

async fn accept(listener: TcpListener, proxy: Rc<Proxy>, open: Rc<RefCell<VecDeque<JoinHandle<()>>>>) {
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let mut open = open.borrow_mut();
        open.retain(|task| !task.is_finished());
        open.push_back(spawn_local(serve_connection(stream, peer.ip(), proxy.clone())));
        if open.len() > MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
    }
}

async fn serve_connection(stream: TcpStream, peer: IpAddr, proxy: Rc<Proxy>) {
    let service = service_fn(|request: Request<_>| {
        let proxy = proxy.clone();
        async move { Ok::<_, Infallible>(respond(&proxy, &request.into_parts().0, peer).await) }
    });
    let mut server = http1::Builder::new();
    // With half_close a caller who gives up does not cancel a probe whose verdict the next one needs.
    server.keep_alive(false).half_close(true).max_buf_size(LARGEST_REQUEST);
    // A bad request or an early hang-up is not worth a log line.
    let _ = timeout(CONNECTION_TIMEOUT, server.serve_connection(TokioIo::new(stream), service)).await;
}

async fn respond(proxy: &Proxy, request: &Parts, peer: IpAddr) -> Reply {
    if !matches!(request.method, Method::GET | Method::HEAD | Method::OPTIONS) {
        let mut response = reply(StatusCode::METHOD_NOT_ALLOWED, PLAIN_TEXT, "use GET\n");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD, OPTIONS"));
        return response;
    }
    match request.uri.path() {
        "/healthz" => reply(StatusCode::OK, PLAIN_TEXT, "OK"),
        "/readyz" if proxy.stopping.get() => reply(StatusCode::SERVICE_UNAVAILABLE, PLAIN_TEXT, "draining\n"),
        "/readyz" if proxy.readiness.reaches_any(&proxy.brokers()).await => reply(StatusCode::OK, PLAIN_TEXT, "OK"),
        "/readyz" => reply(StatusCode::SERVICE_UNAVAILABLE, PLAIN_TEXT, "no upstream is reachable\n"),
        "/metrics" => match proxy.recent_metrics.get(async { proxy.render_metrics().await.map(Bytes::from) }).await {
            Ok(text) => reply(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
            Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, PLAIN_TEXT, format!("{error}\n")),
        },
        "/" if proxy.with_config(|config| config.console.is_some()) => console::respond(proxy, request, "", peer).await,
        path if let Some(rest) = path.strip_prefix("/console").filter(|it| it.is_empty() || it.starts_with('/')) => {
            console::respond(proxy, request, rest, peer).await
        }
        _ => reply(StatusCode::NOT_FOUND, PLAIN_TEXT, "try /healthz, /readyz or /metrics\n"),
    }
}

pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
