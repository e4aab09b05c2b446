//! The stand-ins for `verdicts`, `calls`, `broker`, `http`, `hashes`, `names`, `passwords` and `subscription`, which only take notes.

use super::host::with;
use crate::broker::{Binding, Exchange, Publication, Queue};
use crate::calls::{Context, Disposition};
use crate::names::Rule;

/// Something that a plugin asked for, other than an [`Action`](super::Action).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Request {
    Absorb,
    /// Tickets count from 1.
    Defer {
        ticket: u64,
        timeout: u64,
    },
    Resume {
        ticket: u64,
        note: Vec<u8>,
    },
    Mark {
        note: Vec<u8>,
        keep: bool,
    },
    Wait(Context),
    Publish(Context, Box<Publication>),
    DeclareExchange(Context, Exchange),
    DeclareQueue(Context, Queue),
    BindQueue(Context, Binding),
    BindExchange(Context, Binding),
    Get(Context, String),
    Settle(Context, u64, Disposition),
    Http(Context, crate::http::Request),
    /// The password and the hash.
    Verify(Context, Vec<u8>, String),
    MapNames(Vec<Rule>),
    UseVhost(String),
    UseLogin(String, Vec<u8>),
    /// The exchange and the routing key.
    AddRoute(String, String),
}

/// Defines imports that record a request.
macro_rules! recording {
    ($($name:ident($($argument:ident: $kind:ty),*) => $request:expr;)*) => {$(
        pub fn $name($($argument: $kind),*) {
            with(|host| host.requests.push($request));
        }
    )*};
}

pub mod verdicts {
    use super::*;

    recording! {
        absorb() => Request::Absorb;
        resume(ticket: u64, note: &[u8]) => Request::Resume { ticket, note: note.into() };
        mark(note: &[u8], keep: bool) => Request::Mark { note: note.into(), keep };
    }

    pub fn defer(timeout: u64) -> u64 {
        with(|host| {
            host.tickets += 1;
            host.requests.push(Request::Defer { ticket: host.tickets, timeout });
            host.tickets
        })
    }

    pub fn resumed() -> Option<Vec<u8>> {
        with(|host| host.resumed.clone())
    }
}

pub mod calls {
    use super::*;

    recording! { wait(context: &Context) => Request::Wait(context.clone()); }
}

pub mod broker {
    use super::*;

    recording! {
        publish(context: &Context, it: &Publication) => Request::Publish(context.clone(), Box::new(it.clone()));
        declare_exchange(context: &Context, it: &Exchange) => Request::DeclareExchange(context.clone(), it.clone());
        declare_queue(context: &Context, it: &Queue) => Request::DeclareQueue(context.clone(), it.clone());
        bind_queue(context: &Context, it: &Binding) => Request::BindQueue(context.clone(), it.clone());
        bind_exchange(context: &Context, it: &Binding) => Request::BindExchange(context.clone(), it.clone());
        get(context: &Context, queue: &str) => Request::Get(context.clone(), queue.into());
        settle(context: &Context, receipt: u64, how: Disposition) => Request::Settle(context.clone(), receipt, how);
    }
}

pub mod http {
    use super::*;

    recording! { send(context: &Context, it: &crate::http::Request) => Request::Http(context.clone(), it.clone()); }

    /// Every host counts as listed.
    pub fn check_url(url: &str) -> Result<(), String> {
        let is_http = url.starts_with("http://") || url.starts_with("https://");
        if is_http { Ok(()) } else { Err("the URL must start with https:// or http://".into()) }
    }
}

pub mod hashes {
    use super::*;

    recording! {
        verify(context: &Context, password: &[u8], hash: &str) => Request::Verify(context.clone(), password.into(), hash.into());
    }

    /// Only its start is looked at.
    pub fn check_hash(hash: &str) -> Result<(), String> {
        let is_known = hash.starts_with("$2") || hash.starts_with("$argon2");
        if is_known { Ok(()) } else { Err("it is neither a bcrypt hash nor an Argon2 one".into()) }
    }
}

pub mod names {
    use super::*;

    recording! {
        map_names(rules: &[Rule]) => Request::MapNames(rules.into());
        use_vhost(vhost: &str) => Request::UseVhost(vhost.into());
        use_login(user: &str, password: &[u8]) => Request::UseLogin(user.into(), password.into());
    }
}

pub mod passwords {
    pub fn password() -> Option<Vec<u8>> {
        super::with(|host| host.password.clone())
    }
}

pub mod subscription {
    use super::*;

    recording! { add_route(exchange: &str, key: &str) => Request::AddRoute(exchange.into(), key.into()); }
}
