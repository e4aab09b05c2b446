//! The `calls`, `broker`, `http` and `hashes` imports.

use amqplug_core::frame::{Method, flag};
use wasmtime::Result;

use super::Host;
use crate::plugin::bindings::broker::{self, Binding, Exchange, Publication, Queue};
use crate::plugin::bindings::calls::{self, Context, Disposition};
use crate::plugin::bindings::types::{Field, Value};
use crate::plugin::bindings::{hashes, http};
use crate::plugin::callout;
use crate::plugin::convert::{self, new_table, short};
use crate::plugin::effects::{GuestCall, Request};
use crate::plugin::hashing::Hash;

impl Host {
    fn call(&mut self, context: Context, request: Request, bytes: usize) -> Result<()> {
        let client = self.client_by_id(context.client).cloned();
        self.requests(&context.note, bytes)?.calls.push(GuestCall { context, client, request });
        Ok(())
    }

    fn call_method(&mut self, context: Context, method: Method) -> Result<()> {
        let payload = method.to_vec();
        let bytes = payload.len();
        self.call(context, Request::Method(payload), bytes)
    }
}

fn name<'a>(what: &str, text: &'a str) -> Result<&'a [u8]> {
    Ok(short(what, text)?.as_bytes())
}

fn flags<const N: usize>(bits: [(u8, bool); N]) -> u8 {
    bits.iter().filter(|(_, is_set)| *is_set).map(|(bit, _)| bit).sum()
}

impl calls::Host for Host {
    fn wait(&mut self, context: Context) -> Result<()> {
        self.call(context, Request::Wait, 0)
    }
}

impl http::Host for Host {
    fn send(&mut self, context: Context, request: http::Request) -> Result<()> {
        let headers: usize = request.headers.iter().map(|it| size_of_val(it) + it.name.len() + it.value.len()).sum();
        let bytes = request.method.len() + request.url.len() + headers + request.body.len();
        self.call(context, Request::Http(request), bytes)
    }

    fn check_url(&mut self, url: String) -> Result<(), String> {
        callout::listed_url(&url, &self.version).map(drop)
    }
}

impl hashes::Host for Host {
    fn verify(&mut self, context: Context, password: Vec<u8>, hash: String) -> Result<()> {
        let bytes = password.len() + hash.len();
        self.call(context, Request::Verify { password, hash }, bytes)
    }

    fn check_hash(&mut self, hash: String) -> Result<(), String> {
        Hash::parse(&hash).map(drop)
    }
}

impl broker::Host for Host {
    fn publish(&mut self, context: Context, message: Publication) -> Result<()> {
        let field = |field: &Field| match &field.value {
            Value::Text(text) => text.len(),
            Value::Bytes(bytes) | Value::Raw(bytes) => bytes.len(),
            _ => 0,
        } + field.name.len() + size_of::<Field>();
        let headers = message
            .set_headers
            .iter()
            .map(field)
            .chain(message.remove_headers.iter().map(|name| size_of::<String>() + name.len()));
        let bytes = headers.sum::<usize>() + message.body.as_ref().map_or(0, Vec::len);
        convert::check_lengths(&message)?;
        self.call(context, Request::Publish(Box::new(message)), bytes)
    }

    fn declare_exchange(&mut self, context: Context, it: Exchange) -> Result<()> {
        let (exchange, kind, arguments) =
            (name("the exchange", &it.name)?, name("the kind", &it.kind)?, new_table(&it.arguments)?);
        let flags = flags([
            (flag::PASSIVE, it.passive),
            (flag::DURABLE, it.durable),
            (flag::EXCHANGE_AUTO_DELETE, it.auto_delete),
            (flag::EXCHANGE_INTERNAL, it.internal),
        ]);
        self.call_method(
            context,
            Method::ExchangeDeclare { ticket: 0, exchange, kind, flags, arguments: arguments.table() },
        )
    }

    fn declare_queue(&mut self, context: Context, it: Queue) -> Result<()> {
        let (queue, arguments) = (name("the queue", &it.name)?, new_table(&it.arguments)?);
        let flags = flags([
            (flag::PASSIVE, it.passive),
            (flag::DURABLE, it.durable),
            (flag::QUEUE_AUTO_DELETE, it.auto_delete),
        ]);
        self.call_method(context, Method::QueueDeclare { ticket: 0, queue, flags, arguments: arguments.table() })
    }

    fn bind_queue(&mut self, context: Context, it: Binding) -> Result<()> {
        let ([queue, exchange, routing_key], table) = (binding(&it)?, new_table(&it.arguments)?);
        self.call_method(
            context,
            Method::QueueBind { ticket: 0, queue, exchange, routing_key, flags: 0, arguments: table.table() },
        )
    }

    fn bind_exchange(&mut self, context: Context, it: Binding) -> Result<()> {
        let ([destination, source, routing_key], table) = (binding(&it)?, new_table(&it.arguments)?);
        self.call_method(
            context,
            Method::ExchangeBind { ticket: 0, destination, source, routing_key, flags: 0, arguments: table.table() },
        )
    }

    fn get(&mut self, context: Context, queue: String) -> Result<()> {
        self.call_method(context, Method::BasicGet { ticket: 0, queue: name("the queue", &queue)?, flags: 0 })
    }

    fn settle(&mut self, context: Context, receipt: u64, disposition: Disposition) -> Result<()> {
        self.call(context, Request::Settle { receipt, disposition: convert::disposition(disposition) }, 0)
    }
}

fn binding(it: &Binding) -> Result<[&[u8]; 3]> {
    Ok([
        name("the destination", &it.destination)?,
        name("the source", &it.source)?,
        name("the routing key", &it.routing_key)?,
    ])
}
