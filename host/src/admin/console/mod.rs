//! The read-only web console under `/console`. Its files are in `host/console`.

mod access;

use std::net::IpAddr;
use std::time::Duration;

use amqplug_core::history::{Event, History, Kind};
use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use include_dir::{Dir, include_dir};
use serde::Serialize;

use super::http::{PLAIN_TEXT, Reply, reply};
use super::overview;
use super::proxy::Proxy;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/console");

/// The page asks every second.
const INTERVAL: Duration = Duration::from_secs(2);
const EVENTS_OF_A_KIND: usize = 50;
const HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// `path` is what follows `/console`.
pub async fn respond(proxy: &Proxy, request: &Parts, path: &str, peer: IpAddr) -> Reply {
    let is_data = path.starts_with("/api/");
    let access = proxy.with_config(|config| match &config.console {
        Some(console) => access::check(console, &request.headers, peer, is_data),
        None => Err((StatusCode::NOT_FOUND, "the console is off; set console.enabled, or pass --console\n")),
    });
    let mut response = match (access, path) {
        (Err((status, why)), _) => reply(status, PLAIN_TEXT, why),
        (_, "") => {
            let mut response = reply(StatusCode::TEMPORARY_REDIRECT, PLAIN_TEXT, "");
            response.headers_mut().insert(header::LOCATION, HeaderValue::from_static("console/"));
            response
        }
        (_, "/api/overview") => {
            json(proxy.recent_overview.get(async { encode(overview::of(proxy, INTERVAL).await) }).await)
        }
        (_, "/api/events") => json(encode(latest_events(&proxy.shared.history))),
        (_, "/") => file("index.html"),
        (_, path) => file(path.trim_start_matches('/')),
    };
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn latest_events(history: &History) -> Vec<Event> {
    let of_kind = |&kind: &Kind| history.select(0, EVENTS_OF_A_KIND, |event| event.kind == kind).0;
    let mut events: Vec<_> = Kind::ALL.iter().flat_map(of_kind).collect();
    events.sort_by_key(|event| (event.unix_ms, event.id));
    events
}

fn encode(value: impl Serialize) -> serde_json::Result<Bytes> {
    serde_json::to_vec(&value).map(Bytes::from)
}

fn json(body: serde_json::Result<Bytes>) -> Reply {
    match body {
        Ok(body) => reply(StatusCode::OK, "application/json", body),
        Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, PLAIN_TEXT, format!("{error}\n")),
    }
}

fn file(name: &str) -> Reply {
    let content_type = match name.rsplit_once('.') {
        Some((_, "html")) => "text/html; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        _ => PLAIN_TEXT,
    };
    match FILES.get_file(name) {
        Some(file) => reply(StatusCode::OK, content_type, file.contents()),
        None => reply(StatusCode::NOT_FOUND, PLAIN_TEXT, "the console has no such file\n"),
    }
}
