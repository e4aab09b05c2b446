//! Requests to the hosts that the plugin's `http.hosts` lists. No redirect is followed.

pub use crate::bindings::base::amqplug::plugin::http::Request;
use crate::calls::{Context, Header};
use crate::host;

impl Request {
    pub fn get(url: impl Into<String>) -> Self {
        Self { method: "GET".into(), url: url.into(), headers: Vec::new(), body: Vec::new() }
    }

    pub fn post(url: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self { method: "POST".into(), body: body.into(), ..Self::get(url) }
    }

    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push(Header { name: name.into(), value: value.into() });
        self
    }
}

pub fn send(context: &Context, request: &Request) {
    host::http::send(context, request);
}

/// Says why [`send`] would not take this URL, so that `configure` can refuse it.
pub fn check_url(url: &str) -> Result<(), String> {
    host::http::check_url(url)
}
