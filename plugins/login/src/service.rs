//! What is asked of an HTTP service, and what its answers mean.

use std::collections::BTreeMap;

use amqplug_sdk::Client;
use amqplug_sdk::calls::Response;
use amqplug_sdk::http::{self, Request};
use common::keys;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::settings::is_name;

pub struct Service {
    url: String,
    headers: BTreeMap<String, String>,
    identity: String,
}

/// An unknown key may be a refusal in other words, such as `"allow": false`.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mapping {
    pub user: Option<String>,
    pub password: Option<String>,
    pub vhost: Option<String>,
}

impl Service {
    pub fn new(url: String, headers: BTreeMap<String, String>) -> Result<Self, String> {
        http::check_url(&url).map_err(|why| format!("url: {why}"))?;
        let identity = keys::digest([&url].into_iter().chain(headers.iter().flat_map(|(name, value)| [name, value])));
        Ok(Self { url, headers, identity })
    }

    /// It differs between any two services.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    pub fn request(&self, client: &Client, password: &[u8]) -> Request {
        let Client { user, vhost, address, .. } = client;
        let body =
            json!({ "user": user, "password": str::from_utf8(password).ok(), "vhost": vhost, "address": address });
        let request = Request::post(&self.url, body.to_string()).header("content-type", "application/json");
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }
}

/// None is a refusal. The error quotes nothing of the body, which may hold a password.
pub fn read(response: &Response) -> Result<Option<Mapping>, String> {
    let body = response.body.trim_ascii();
    match response.status {
        401 | 403 => Ok(None),
        200 | 204 if body.is_empty() => Ok(Some(Mapping::default())),
        200 => {
            let is_whole = |it: &Mapping| {
                it.user.is_some() == it.password.is_some()
                    && [&it.user, &it.vhost].into_iter().flatten().all(|it| is_name(it))
            };
            let mapping = serde_json::from_slice(body).ok().filter(|it| body.starts_with(b"{") && is_whole(it));
            mapping.map(Some).ok_or_else(|| {
                "the service's answer must be empty, or a JSON object with only user and password, vhost, or all three".into()
            })
        }
        status => Err(format!("the service answered with status {status}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_yes_admits() {
        let outcome = |status, body: &str| read(&Response { status, headers: Vec::new(), body: body.into() });
        for (status, body) in [(204, ""), (200, "\n"), (200, "{}")] {
            assert_eq!(outcome(status, body), Ok(Some(Mapping::default())));
        }
        assert_eq!(outcome(200, r#"{"vhost": "v"}"#).unwrap().unwrap().vhost.as_deref(), Some("v"));
        assert_eq!([outcome(401, "{}"), outcome(403, "")], [Ok(None), Ok(None)]);
        for (status, body) in [
            (200, "deny"),
            (200, r#"{"allow": false}"#),
            (200, r#"{"user": "u"}"#),
            (200, "[null,null,null]"),
            (302, ""),
            (500, "{}"),
        ] {
            assert!(outcome(status, body).is_err(), "{status} {body}");
        }
    }
}
