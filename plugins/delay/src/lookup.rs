//! Asks the broker whether an exchange is a delayed one, and makes it one. The client's event is deferred meanwhile.

use amqplug_sdk::broker::{self, Exchange};
use amqplug_sdk::calls::{CallResult, Context, Failure};
use amqplug_sdk::{ClientId, Reply, metrics, verdicts, warn};
use common::reserved::DELAY_SUFFIX;
use common::{NOT_FOUND, note, turn};
use serde::{Deserialize, Serialize};

use crate::known;
use crate::topology::{self, Delayed};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Task {
    Look,
    Enter,
    /// The same, with the levels first.
    EnterAnew,
}

/// The note of a resumed event.
#[derive(Serialize, Deserialize)]
enum Progress {
    Due(Task),
    Done(Task),
    Failed(Task, u16, String),
}

/// The note of a call.
#[derive(Serialize, Deserialize)]
struct Call {
    task: Task,
    is_last: bool,
}

pub enum Answer {
    Deferred,
    Delayed,
    Ordinary,
    Refused(Reply),
}

#[derive(Clone, Copy)]
pub struct Channel(pub ClientId, pub u16);

impl Channel {
    fn start(self, task: Task, delayed: &Delayed, exchange: Option<&Exchange>) -> Answer {
        if let Some(turn) = turn::defer(self.0, self.1, &note::write(&Progress::Due(task))) {
            let [call, last] = [false, true].map(|is_last| turn.context(&note::write(&Call { task, is_last })));
            exchange.into_iter().for_each(|exchange| broker::declare_exchange(&call, exchange));
            if task == Task::EnterAnew {
                topology::declare_levels(&call);
            }
            match task {
                Task::Look => {
                    topology::look_for(&call, &delayed.name);
                    topology::look_for(&last, &topology::entrance(&delayed.name));
                }
                Task::Enter | Task::EnterAnew => delayed.declare_entrance(&call, &last),
            }
        }
        Answer::Deferred
    }

    fn finish(self, task: Task, delayed: &Delayed) -> Answer {
        if task == Task::EnterAnew {
            known::note_levels(self.0);
        }
        known::note_delayed(self.0, delayed);
        Answer::Delayed
    }

    /// For a client's declare of a delayed exchange, which the broker is to have as `exchange`.
    pub fn declare(self, exchange: &Exchange) -> Answer {
        let delayed = &Delayed { name: exchange.name.clone(), durable: exchange.durable, internal: exchange.internal };
        let task = match note::resumed() {
            None if known::has_levels(self.0) => Task::Enter,
            None | Some(Progress::Failed(Task::Enter, NOT_FOUND, _)) => Task::EnterAnew,
            Some(Progress::Due(task)) => task,
            Some(Progress::Done(task)) => return self.finish(task, delayed),
            Some(Progress::Failed(_, code, text)) => return refusal(&delayed.name, code, text),
        };
        self.start(task, delayed, Some(exchange))
    }

    /// For a publish with a delay. An exchange that `is_listed` in the settings is made a delayed one.
    pub fn find(self, name: &str, is_listed: bool) -> Answer {
        let progress = note::resumed();
        // One that waits for its turn must take it, or the others would wait on.
        if progress.is_none()
            && let Some(is_delayed) = known::is_delayed(self.0, name)
        {
            return if is_delayed { Answer::Delayed } else { Answer::Ordinary };
        }
        let shape = known::shape(self.0, name);
        let should_exist = is_listed || shape.is_some();
        let delayed = &shape.unwrap_or(Delayed { name: name.into(), durable: true, internal: false });
        match progress {
            None => self.start(Task::Look, delayed, None),
            Some(Progress::Due(task)) => self.start(task, delayed, None),
            Some(Progress::Done(task)) => self.finish(task, delayed),
            Some(Progress::Failed(Task::Look, NOT_FOUND, _)) if should_exist => {
                self.start(Task::EnterAnew, delayed, None)
            }
            Some(Progress::Failed(Task::Look, NOT_FOUND, text)) => {
                // An exchange that is missing itself may be declared as a delayed one at any moment.
                if text.contains(DELAY_SUFFIX) {
                    known::note_ordinary(self.0, name);
                }
                Answer::Ordinary
            }
            // The exchange itself is missing. So is its entrance, for which the broker closes the channel as it should.
            Some(Progress::Failed(_, NOT_FOUND, _)) => Answer::Delayed,
            Some(Progress::Failed(_, code, text)) => refusal(name, code, text),
        }
    }
}

fn refusal(exchange: &str, code: u16, text: String) -> Answer {
    metrics::count("refused_total", &[("reason", "broker")], 1);
    warn!("cannot delay for the exchange '{exchange}': {text}");
    // The others are for closing a connection.
    Answer::Refused(if (403..=406).contains(&code) {
        Reply::new(code, text)
    } else {
        common::precondition_failed(text)
    })
}

pub fn on_result(context: &Context, result: CallResult) {
    let Some(Call { task, is_last }) = turn::own_note(context).and_then(note::read) else { return };
    if is_last {
        turn::end(context.client);
    }
    let progress = match result {
        CallResult::Failed(Failure::Refused(reply)) => Progress::Failed(task, reply.code, reply.text),
        CallResult::Failed(failure) => Progress::Failed(task, 0, common::explain(&failure).into()),
        _ if is_last => Progress::Done(task),
        _ => return,
    };
    verdicts::resume(context.ticket, note::write(&progress));
}
