//! A case's scripted results.

use std::sync::Arc;

use amqplug_core::policy::{self, OwnedMessage, Reply};
use anyhow::Result;

use super::format::{self, Scripted};
use super::stage::Answer;
use super::wire::{self, short};
use crate::plugin::bindings::calls::{CallResult, Failure, Header, Response};
use crate::plugin::convert;

pub fn answer(given: &Scripted) -> Result<Answer> {
    let of_broker = match given {
        Scripted::Response(format::Response { status, headers, body }) => {
            let headers = headers
                .iter()
                .map(|(name, value)| Header { name: name.to_lowercase(), value: value.clone() })
                .collect();
            let response = Response { status: status.unwrap_or(200), headers, body: body.clone().into() };
            return Ok(Answer::Result(CallResult::Responded(response), None));
        }
        Scripted::Unreachable(why) => {
            return Ok(Answer::Result(CallResult::Failed(Failure::Unreachable(why.clone())), None));
        }
        Scripted::Busy => return Ok(Answer::Result(CallResult::Failed(Failure::Busy), None)),
        Scripted::Done => policy::CallResult::Done,
        Scripted::Empty => policy::CallResult::Empty,
        Scripted::Nacked => policy::CallResult::Nacked,
        Scripted::Returned => policy::CallResult::Returned,
        Scripted::TimedOut => policy::CallResult::TimedOut,
        Scripted::Refused(refusal) => {
            policy::CallResult::Refused(Reply::new(refusal.code.unwrap_or(404), &refusal.text))
        }
        Scripted::Declared(format::Declared { queue, messages, consumers }) => {
            policy::CallResult::Declared { queue: queue.clone(), messages: *messages, consumers: *consumers }
        }
        Scripted::Fetched(given) => {
            let (exchange, routing_key) = (short(&given.exchange)?.into(), short(&given.routing_key)?.into());
            let message = OwnedMessage {
                exchange,
                routing_key,
                properties: wire::properties(given)?,
                body: Arc::new(wire::body(given)?),
            };
            policy::CallResult::Got {
                receipt: given.delivery_tag.unwrap_or(1),
                redelivered: given.redelivered,
                message,
            }
        }
    };
    let (result, message) = convert::call_result(of_broker);
    Ok(Answer::Result(result, message))
}
