//! Translates what RabbitMQ 4 refuses into what it takes. In shadow mode it reports who uses what.

mod audit;
mod forms;

use std::time::Duration;

use amqplug_sdk::broker::{self, Queue};
use amqplug_sdk::calls::{CallResult, Context, Failure};
use amqplug_sdk::{
    Direction, Frames, Message, MessageParts, MessageVerdict, Messages, Method, MethodEvent, MethodVerdict, Plugin,
    Qos, QueueDeclare, Results, Subscriptions, metrics, store, verdicts, views,
};
use common::{PRECONDITION_FAILED, keys, note, reserved, turn};
use serde::{Deserialize, Serialize};

use crate::forms::Settings;

const QUEUE_DECLARE: (u16, u16) = (50, 10);
const QUEUE_DELETE: (u16, u16) = (50, 40);
const BASIC_QOS: (u16, u16) = (60, 10);
/// For how long a queue is taken to stay in the form in which it was found.
const TRUST_FORM: Duration = Duration::from_secs(10);
/// RabbitMQ 4's default `max_message_size`.
const LARGEST_MESSAGE: u64 = 16 << 20;

struct Compat(Settings);

/// Which of a declare's forms the queue has at the broker. They are numbered from the preferred to the client's own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Form {
    Try(usize),
    Is(usize),
    /// It may be this one but for its `x-expires`.
    ExpiresOtherwise(usize),
}

impl Plugin for Compat {
    type Settings = Settings;

    fn configure(settings: Settings) -> Result<(Self, Subscriptions), String> {
        settings.check()?;
        let methods = [QUEUE_DECLARE, QUEUE_DELETE, BASIC_QOS].into_iter();
        let all =
            methods.fold(Subscriptions::new(), |all, (class, method)| all.method(Direction::ToBroker, class, method));
        // Nothing in a message is translated, so only an audit pays for looking at them.
        Ok((Self(settings), if views::is_shadow() { all.publishes(MessageParts::PROPERTIES) } else { all }))
    }
}

impl Compat {
    /// A broker refuses a declare that differs from the queue that it has. So each form is tried on another channel,
    /// where a refusal does no harm, and the client's declare goes on in the first that fits.
    fn declare(&self, event: &MethodEvent, declare: &QueueDeclare) -> MethodVerdict {
        let (forms, resumed) = (self.0.forms(event.client, declare), note::resumed());
        if resumed.is_none() {
            forms::features(declare).for_each(|feature| audit::report(event.client, feature, &declare.queue));
        }
        // To try a form is to declare it, and a later plugin may refuse a route into its own queues.
        if forms.is_empty() || reserved::check_method(&event.method).is_err() {
            return MethodVerdict::Forward;
        }
        let (key, shape) =
            (keys::of_resource("form", event.client, &declare.queue), keys::digest([format!("{forms:?}")]));
        let remembered = || note::stored::<(String, Form)>(&key).filter(|it| it.0 == shape).map(|it| it.1);
        let is_new = declare.exclusive || declare.queue.is_empty() || views::is_shadow();
        let form = if is_new { Form::Is(0) } else { resumed.or_else(remembered).unwrap_or(Form::Try(0)) };
        let form = match form {
            Form::ExpiresOtherwise(place) if !forms::gets_expiry(declare) => Form::Try(place + 1),
            other => other,
        };
        let (found, chosen) = match form {
            Form::Try(place) if place < forms.len() => return try_form(event, place, &forms[place]),
            Form::ExpiresOtherwise(_) => ("existing", Some(QueueDeclare { passive: true, ..declare.clone() })),
            Form::Is(0) => ("translated", forms.into_iter().next()),
            Form::Is(place) | Form::Try(place) => ("existing", forms.into_iter().nth(place)),
        };
        // A passive declare must not stand in for that of a queue which has gone since.
        if resumed.is_some() && !matches!(form, Form::ExpiresOtherwise(_)) {
            note::remember(&key, &(shape, form), TRUST_FORM);
        }
        metrics::count("declares_total", &[("form", found)], 1);
        chosen.map_or(MethodVerdict::Forward, |declare| MethodVerdict::Replace(Method::QueueDeclare(declare)))
    }
}

fn try_form(event: &MethodEvent, place: usize, form: &QueueDeclare) -> MethodVerdict {
    if let Some(turn) = turn::defer(event.client, event.channel, &note::write(&Form::Try(place))) {
        let QueueDeclare { queue: name, passive, durable, auto_delete, arguments, .. } = form.clone();
        broker::declare_queue(
            &turn.context(&note::write(&place)),
            &Queue { name, passive, durable, auto_delete, arguments },
        );
    }
    MethodVerdict::Forward
}

impl Results for Compat {
    fn on_result(&mut self, context: Context, result: CallResult) {
        let Some(place) = turn::own_note(&context).and_then(note::read::<usize>) else { return };
        turn::end(context.client);
        let differs = match &result {
            CallResult::Failed(Failure::Refused(reply)) if reply.code == PRECONDITION_FAILED => {
                reply.text.strip_prefix("PRECONDITION_FAILED - inequivalent arg ")
            }
            _ => None,
        };
        let form = match differs {
            Some(argument) if argument.starts_with("'x-expires'") => Form::ExpiresOtherwise(place),
            Some(_) => Form::Try(place + 1),
            // The client is to get any other refusal from the broker itself.
            None => Form::Is(place),
        };
        verdicts::resume(context.ticket, note::write(&form));
    }
}

impl Frames for Compat {
    fn on_method(&mut self, event: MethodEvent) -> MethodVerdict {
        match &event.method {
            Method::QueueDeclare(declare) if !declare.passive => return self.declare(&event, declare),
            Method::QueueDelete(delete) => store::delete(&keys::of_resource("form", event.client, &delete.queue)),
            Method::BasicQos(qos) if qos.global => {
                audit::report(event.client, "global_qos", "");
                if !self.0.keeps_global_qos(event.client) {
                    return MethodVerdict::Replace(Method::BasicQos(Qos { global: false, ..*qos }));
                }
            }
            _ => {}
        }
        MethodVerdict::Forward
    }
}

impl Messages for Compat {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        if message.size > LARGEST_MESSAGE {
            audit::report(message.client, "large_message", &message.routing_key);
        }
        if message.header("x-death").is_some() {
            audit::report(message.client, "republished_x_death", &message.routing_key);
        }
        MessageVerdict::Forward
    }
}

amqplug_sdk::export!(Compat: Frames, Results, Messages);

#[cfg(test)]
mod tests;
