//! A plugin's HTTP requests. They are made on other threads, and only to the hosts of its table.

use std::io::Read;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use ureq::Agent;
use ureq::http::{Request, header};
use url::Url;

use super::bindings::calls::{CallResult, Failure, Header, Response};
use super::bindings::http;
use super::effects::Reply;
use super::grants::{HttpGrant, Origin};
use super::host::clock::Clock;
use super::https;
use super::version::Version;

const LARGEST_HEAD: usize = 64 << 10;
/// They would send a request elsewhere, or say where it ends.
const HOSTS_OWN: [header::HeaderName; 6] = [
    header::HOST,
    header::CONTENT_LENGTH,
    header::TRANSFER_ENCODING,
    header::CONNECTION,
    header::UPGRADE,
    header::EXPECT,
];

/// One version's connections, over all workers.
pub struct HttpClient {
    /// Made at the first request, since it reads the system's certificates.
    agent: OnceLock<Agent>,
    places: Semaphore,
    grant: HttpGrant,
}

impl HttpClient {
    pub fn new(grant: &HttpGrant) -> Arc<Self> {
        Arc::new(Self { agent: OnceLock::new(), places: Semaphore::new(grant.in_flight.into()), grant: grant.clone() })
    }

    fn fetch(&self, request: Request<Vec<u8>>, deadline: Instant) -> Result<Response, ureq::Error> {
        let agent = self.agent.get_or_init(|| {
            let config =
                https::client(self.grant.timeout).proxy(None).max_redirects(0).max_response_header_size(LARGEST_HEAD);
            let idle = self.grant.in_flight.into();
            config
                .allow_non_standard_methods(true)
                .max_idle_connections(idle)
                .max_idle_connections_per_host(idle)
                .build()
                .new_agent()
        });
        let left = Some(deadline.saturating_duration_since(Instant::now()));
        let response = match request.body().is_empty() && request.method().is_safe() {
            true => agent.run(agent.configure_request(request.map(drop)).timeout_global(left).build()),
            false => agent.run(agent.configure_request(request).timeout_global(left).build()),
        };
        let (head, body) = response?.into_parts();
        let header = |(name, value): (&header::HeaderName, &header::HeaderValue)| Header {
            name: name.to_string(),
            value: String::from_utf8_lossy(value.as_bytes()).into(),
        };
        let mut bytes = Vec::new();
        body.into_reader().take(self.grant.max_size + 1).read_to_end(&mut bytes)?;
        let body = Some(bytes)
            .filter(|it| it.len() as u64 <= self.grant.max_size)
            .ok_or(ureq::Error::BodyExceedsLimit(self.grant.max_size))?;
        Ok(Response { status: head.status.as_u16(), headers: head.headers.iter().map(header).collect(), body })
    }
}

/// The error quotes no more of the URL than its host.
pub fn listed_url(url: &str, version: &Version) -> Result<Url, String> {
    let url = Url::parse(url).map_err(|why| format!("the URL is not valid: {why}"))?;
    let (origin, hosts) = (Origin::of(&url), &version.spec.http.hosts);
    if !matches!(url.scheme(), "http" | "https") {
        return Err("the URL must start with https:// or http://".into());
    }
    // Outside a proxy nothing is sent, so a test need not list its hosts.
    if !(hosts.contains(&origin) || hosts.is_empty() && !matches!(version.shared.clock, Clock::Running(_))) {
        return Err(format!("{} is not among the plugin's http.hosts", origin.as_str()));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the URL holds a login; send an authorization header".into());
    }
    Ok(url)
}

/// A request that has been checked.
pub struct Callout {
    pub request: Request<Vec<u8>>,
    client: Arc<HttpClient>,
    timeout: Duration,
}

impl Callout {
    pub fn new(given: http::Request, version: &Version, timeout: Duration) -> Result<Self, String> {
        let (client, http::Request { method, url, headers, body }) = (version.http.clone(), given);
        let mut url = listed_url(&url, version)?;
        if body.len() as u64 > client.grant.max_size {
            return Err("the request's body is larger than http.max_size".into());
        } else if url.as_str().len() + headers.iter().map(|it| it.name.len() + it.value.len() + 32).sum::<usize>()
            > LARGEST_HEAD
        {
            return Err("the URL and the headers are larger than 64 KiB".into());
        }
        url.set_fragment(None);
        let builder = Request::builder().method(method.to_ascii_uppercase().as_str()).uri(url.as_str());
        let builder = headers.iter().fold(builder, |builder, it| builder.header(&it.name, &it.value));
        let request = builder.body(body).map_err(|why| format!("the request is not valid: {why}"))?;
        match HOSTS_OWN.iter().find(|name| request.headers().contains_key(*name)) {
            Some(name) => Err(format!("the header {name} is the host's to set")),
            None if request.method() == "CONNECT" => Err("CONNECT is not allowed".into()),
            None => Ok(Self { timeout: timeout.min(client.grant.timeout), request, client }),
        }
    }

    pub fn weight(&self) -> usize {
        let headers = self.request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
        self.request.body().len()
            + self.request.uri().path_and_query().map_or(0, |it| it.as_str().len())
            + headers.sum::<usize>()
    }

    /// Must run on a worker. The time that it waits for a place counts toward its timeout.
    pub fn start(self, reply: Reply) {
        let Self { request, client, timeout } = self;
        let deadline = Instant::now() + timeout;
        tokio::spawn(async move {
            let Ok(Ok(_place)) = tokio::time::timeout_at(deadline.into(), client.places.acquire()).await else {
                return reply.fail(Failure::TimedOut);
            };
            let fetcher = client.clone();
            match tokio::task::spawn_blocking(move || fetcher.fetch(request, deadline)).await {
                Ok(Ok(response)) => reply.send(CallResult::Responded(response), None),
                Ok(Err(ureq::Error::Timeout(_))) => reply.fail(Failure::TimedOut),
                Ok(Err(ureq::Error::BodyExceedsLimit(_))) => {
                    reply.fail(Failure::Unreachable("the response is larger than http.max_size".into()))
                }
                Ok(Err(error)) => reply.fail(Failure::Unreachable(error.to_string())),
                Err(_) => reply.fail(Failure::Unreachable("the request was abandoned".into())),
            }
        });
    }
}
