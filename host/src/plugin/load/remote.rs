//! Fetches a pinned plugin from a web server or an OCI registry, once.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, StatusCode, Uri, header};
use ureq::{Agent, Body, ResponseExt};
use url::Url;

use super::cache::Entry;
use super::{MAX_FILE_SIZE, check_pin, digest};
use crate::plugin::https;
use crate::plugin::secrets::Secret;
use crate::plugin::source::Pin;

const TIMEOUT: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// What registries accept for a manifest.
const MAX_JSON_SIZE: u64 = 4 << 20;
const MANIFEST_TYPES: &str =
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";

pub fn read(url: &Url, pin: &Pin, credentials: Option<&Secret>) -> Result<Vec<u8>> {
    // By its address too: a new tag with the old pin is a mistake, which the cache must not hide.
    let address = &url[..url::Position::AfterPath];
    let entry = Entry::fetched(&digest(format!("{address} {}", pin.as_str()).as_bytes()));
    if let Some(wasm) = entry.as_ref().and_then(Entry::read) {
        return Ok(wasm);
    }
    let mut server = Server::new(credentials)?;
    let wasm = match url.scheme() {
        "oci" => pull(&mut server, url, pin)?,
        _ => body(server.get(url.as_str(), "*/*")?, MAX_FILE_SIZE)?,
    };
    check_pin(pin, &digest(&wasm))?;
    entry.inspect(|entry| entry.write(&wasm));
    Ok(wasm)
}

fn pull(server: &mut Server, url: &Url, pin: &Pin) -> Result<Vec<u8>> {
    #[derive(Deserialize)]
    struct Manifest {
        layers: Vec<Layer>,
    }
    #[derive(Deserialize)]
    struct Layer {
        digest: String,
    }

    let (repository, reference) = split_reference(url.path().trim_matches('/'));
    let registry = if url.authority() == "docker.io" { "registry-1.docker.io" } else { url.authority() };
    let base = |scheme: &str| format!("{scheme}://{registry}/v2/{repository}");
    let ask = |server: &mut Server, base: &str| server.get(&format!("{base}/manifests/{reference}"), MANIFEST_TYPES);
    let (base, answer) = match ask(server, &base("https")) {
        // As other registry clients do, since one that is started for a trial has no certificate.
        Err(error) if is_loopback(url) && is_not_tls(&error) => {
            server.allow_plain_text();
            (base("http"), ask(server, &base("http"))?)
        }
        answer => (base("https"), answer?),
    };
    let Manifest { layers } = json(answer).context("the registry sent no manifest of one artifact")?;
    let wanted = format!("sha256:{}", pin.as_str());
    let found: Vec<_> = layers.into_iter().map(|layer| layer.digest).collect();
    ensure!(
        found.contains(&wanted),
        "no layer has the pinned SHA-256; there are: {}",
        found[..found.len().min(8)].join(", ")
    );
    body(server.get(&format!("{base}/blobs/{wanted}"), "*/*")?, MAX_FILE_SIZE)
}

/// The repository, and its tag or digest. With both, the digest counts.
fn split_reference(path: &str) -> (&str, &str) {
    let (name, digest) = path.split_once('@').map_or((path, None), |(name, digest)| (name, Some(digest)));
    let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));
    (repository, digest.unwrap_or(tag))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn is_not_tls(error: &anyhow::Error) -> bool {
    let cause = match error.downcast_ref() {
        Some(ureq::Error::Rustls(cause)) => Some(cause),
        Some(ureq::Error::Io(error)) => error.get_ref().and_then(|cause| cause.downcast_ref()),
        _ => None,
    };
    matches!(cause, Some(rustls::Error::InvalidMessage(_)))
}

struct Server {
    agent: Agent,
    /// A value for the Authorization header, from the operator's credentials.
    basic: Option<String>,
    /// The same, from a registry's token service.
    bearer: Option<String>,
}

impl Server {
    fn new(credentials: Option<&Secret>) -> Result<Self> {
        let login = credentials.map(Secret::read).transpose().context("credentials")?;
        ensure!(login.as_ref().is_none_or(|login| login.contains(':')), "credentials must hold USER:PASSWORD");
        let basic = login.map(|login| format!("Basic {}", BASE64_STANDARD.encode(login)));
        Ok(Self { agent: Self::agent(true), basic, bearer: None })
    }

    /// It follows redirects, which the pin makes safe, and leaves the Authorization header out of them.
    fn agent(https_only: bool) -> Agent {
        https::client(TIMEOUT).timeout_connect(Some(CONNECT_TIMEOUT)).https_only(https_only).build().new_agent()
    }

    fn allow_plain_text(&mut self) {
        self.agent = Self::agent(false);
    }

    fn get(&mut self, url: &str, accept: &str) -> Result<Response<Body>> {
        let mut answer = self.send(url, accept)?;
        // One that a redirect led to must not learn the credentials by asking.
        let asked: Uri = url.parse()?;
        if self.bearer.is_none()
            && (answer.get_uri().scheme(), answer.get_uri().authority()) == (asked.scheme(), asked.authority())
            && let Some(service) = token_service(&answer)
        {
            self.bearer = Some(self.token(&service).context("the registry's token service")?);
            answer = self.send(url, accept)?;
        }
        self.check(answer)
    }

    fn token(&self, service: &Url) -> Result<String> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let Grant { token, access_token } = json(self.check(self.send(service.as_str(), "application/json")?)?)?;
        Ok(format!("Bearer {}", token.or(access_token).context("it sent no token")?))
    }

    fn send(&self, url: &str, accept: &str) -> Result<Response<Body>> {
        let mut request = self.agent.get(url).header(header::ACCEPT, accept);
        if let Some(authorization) = self.bearer.as_ref().or(self.basic.as_ref()) {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        match request.call() {
            // Its own text would quote an address that may be signed.
            Err(ureq::Error::RequireHttpsOnly(_)) => bail!("it leads to an address without TLS"),
            answer => Ok(answer?),
        }
    }

    fn check(&self, answer: Response<Body>) -> Result<Response<Body>> {
        let status = answer.status();
        let lacks_login = self.basic.is_none() && matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        ensure!(
            status.is_success(),
            "the server answered {status}{}",
            if lacks_login { "; it may need `credentials`" } else { "" }
        );
        Ok(answer)
    }
}

/// Where a refusal says that a token is to be had.
fn token_service(answer: &Response<Body>) -> Option<Url> {
    let demand =
        answer.headers().get(header::WWW_AUTHENTICATE).filter(|_| answer.status() == StatusCode::UNAUTHORIZED)?;
    let challenges = http_auth::parse_challenges(demand.to_str().ok()?).ok()?;
    let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
    let value =
        |wanted| Some(bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?.1.to_unescaped());
    let query = ["service", "scope"].into_iter().filter_map(|name| Some((name, value(name)?)));
    Url::parse_with_params(&value("realm")?, query).ok()
}

fn body(answer: Response<Body>, most: u64) -> Result<Vec<u8>> {
    match answer.into_body().into_with_config().limit(most).read_to_vec() {
        Err(ureq::Error::BodyExceedsLimit(_)) => bail!("it is larger than {} MiB", most >> 20),
        bytes => Ok(bytes?),
    }
}

fn json<T: DeserializeOwned>(answer: Response<Body>) -> Result<T> {
    Ok(serde_json::from_slice(&body(answer, MAX_JSON_SIZE)?)?)
}

#[cfg(test)]
mod tests {
    use super::split_reference;

    #[test]
    fn a_reference_is_a_tag_a_digest_or_the_latest() {
        assert_eq!(split_reference("team/guard"), ("team/guard", "latest"));
        assert_eq!(split_reference("team/guard:1.2"), ("team/guard", "1.2"));
        assert_eq!(split_reference("guard:1.2@sha256:ab"), ("guard", "sha256:ab"));
    }
}
