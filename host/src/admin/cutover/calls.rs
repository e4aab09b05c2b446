//! Requests to either group, under the logins of the vhost's clients. The proxy has no login of its own.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use amqplug_core::cutover::{Account, is_queue_away};
use amqplug_core::frame::{Method, Table, code, flag};
use amqplug_core::policy::{CallRequest, CallResult};
use tokio::sync::oneshot;

use crate::net::WorkerHandle;
use crate::plugin::Chain;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// For a declare, which may have to start a quorum queue, and for a message that is being carried.
const WORK_TIMEOUT: Duration = Duration::from_secs(30);
/// Past this, a new login takes the place of another of its user, as with tokens that are renewed.
const MOST_LOGINS: usize = 256;

static LAST_LINE: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Old,
    New,
}

/// A place in `Calls`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoginId(usize);

struct Login {
    worker: usize,
    account: Account,
    /// By side. A line that has failed backs off, so another is taken.
    lines: [u32; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    Missing(String),
    Refused(String),
    NoAnswer,
}

impl Failure {
    /// The queue is not there, or is another connection's exclusive one.
    pub fn is_out_of_reach(&self) -> bool {
        matches!(self, Self::Missing(_)) || matches!(self, Self::Refused(text) if text.starts_with("RESOURCE_LOCKED"))
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Refused(text) if text.starts_with("ACCESS_REFUSED"))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Missing(text) | Self::Refused(text) => text,
            Self::NoAnswer => "no broker of the group answers",
        })
    }
}

pub struct Calls {
    workers: Vec<WorkerHandle<Chain>>,
    groups: [String; 2],
    logins: Vec<Login>,
    has_overflowed: bool,
}

fn new_line() -> u32 {
    LAST_LINE.fetch_add(1, Relaxed)
}

impl Calls {
    pub fn new(workers: Vec<WorkerHandle<Chain>>, from: &str, to: &str) -> Self {
        Self { workers, groups: [from.into(), to.into()], logins: Vec::new(), has_overflowed: false }
    }

    pub fn add(&mut self, worker: usize, account: Account) -> LoginId {
        let find = |is_it: &dyn Fn(&Account) -> bool| self.logins.iter().position(|login| is_it(&login.account));
        if let Some(index) = find(&|it| it.is_same(&account)) {
            return LoginId(index);
        }
        let is_full = self.logins.len() >= MOST_LOGINS;
        let replaced = find(&|it| is_full && it.user() == account.user());
        if is_full && replaced.is_none() {
            self.has_overflowed = true;
            return LoginId::default();
        }
        let login = Login { worker, account, lines: [new_line(), new_line()] };
        match replaced {
            Some(index) => self.logins[index] = login,
            None => self.logins.push(login),
        }
        LoginId(replaced.unwrap_or(self.logins.len() - 1))
    }

    pub fn overflow(&self) -> Option<String> {
        self.has_overflowed
            .then(|| format!("the vhost has more than {MOST_LOGINS} logins, and the rest were not checked"))
    }

    /// All of them, starting with `first`.
    pub fn logins(&self, first: LoginId) -> impl Iterator<Item = LoginId> + use<> {
        let count = self.logins.len();
        (0..count).map(move |step| LoginId((first.0 + step) % count))
    }

    pub fn user(&self, login: LoginId) -> String {
        self.logins[login.0].account.user()
    }

    /// Sends them together and in order. If one is refused, so are all that have no answer yet.
    pub async fn make_all(
        &mut self,
        login: LoginId,
        side: Side,
        requests: Vec<CallRequest>,
    ) -> Vec<Result<CallResult, Failure>> {
        let Some(Login { worker, account, lines }) = self.logins.get_mut(login.0) else {
            return requests.iter().map(|_| Err(Failure::Refused("no client has logged in yet".into()))).collect();
        };
        let (senders, receivers): (Vec<_>, Vec<_>) = requests.iter().map(|_| oneshot::channel()).unzip();
        let (account, group, line) = (account.clone(), self.groups[side as usize].clone(), lines[side as usize]);
        self.workers[*worker]
            .run(move |core| {
                for (request, sender) in requests.into_iter().zip(senders) {
                    let timeout = timeout_for(&request);
                    core.call_as((&account, &group, line), request, timeout, Box::new(|it| drop(sender.send(it))));
                }
            })
            .await;
        let mut results = Vec::new();
        for receiver in receivers {
            results.push(interpret(receiver.await.unwrap_or(CallResult::TimedOut)));
        }
        if results.iter().any(Result::is_err) {
            lines[side as usize] = new_line();
        }
        results
    }

    pub async fn ask(&mut self, login: LoginId, side: Side, method: Method<'_>) -> Result<CallResult, Failure> {
        self.make_all(login, side, vec![CallRequest::Method(method.to_vec())])
            .await
            .pop()
            .unwrap_or(Err(Failure::NoAnswer))
    }

    /// Tries the other logins if the broker refuses the first. Returns the one that it took.
    pub async fn ask_as_anyone(
        &mut self,
        first: LoginId,
        side: Side,
        method: Method<'_>,
    ) -> Result<(LoginId, CallResult), Failure> {
        let mut failure = None;
        for login in self.logins(first) {
            match self.ask(login, side, method).await {
                Ok(result) => return Ok((login, result)),
                Err(failure) if failure.is_out_of_reach() => return Err(failure),
                Err(Failure::Refused(text)) => failure = failure.or(Some(text)),
                Err(other) => return Err(other),
            }
        }
        Err(Failure::Refused(failure.unwrap_or("no client has logged in yet".into())))
    }

    /// Its messages that are ready, and its consumers.
    pub async fn count(&mut self, login: LoginId, side: Side, queue: &[u8]) -> Result<(u64, u64), Failure> {
        match self.ask_as_anyone(login, side, look_for_queue(queue)).await?.1 {
            CallResult::Declared { messages, consumers, .. } => Ok((messages.into(), consumers.into())),
            _ => Err(Failure::NoAnswer),
        }
    }
}

pub fn look_for_queue(queue: &[u8]) -> Method<'_> {
    Method::QueueDeclare { ticket: 0, queue, flags: flag::PASSIVE, arguments: Table::default() }
}

pub fn look_for_exchange(exchange: &[u8]) -> Method<'_> {
    Method::ExchangeDeclare { ticket: 0, exchange, kind: b"direct", flags: flag::PASSIVE, arguments: Table::default() }
}

fn timeout_for(request: &CallRequest) -> Duration {
    let CallRequest::Method(payload) = request else { return WORK_TIMEOUT };
    match Method::parse(payload) {
        Ok(Method::QueueDeclare { flags, .. } | Method::ExchangeDeclare { flags, .. })
            if flags & flag::PASSIVE != 0 =>
        {
            REQUEST_TIMEOUT
        }
        _ => WORK_TIMEOUT,
    }
}

fn interpret(result: CallResult) -> Result<CallResult, Failure> {
    match result {
        CallResult::Refused(reply) if reply.code == code::NOT_FOUND && !is_queue_away(&reply) => {
            Err(Failure::Missing(reply.text))
        }
        CallResult::Refused(reply) => Err(Failure::Refused(reply.text)),
        CallResult::Nacked => Err(Failure::Refused("the broker nacked the message".into())),
        CallResult::Returned => Err(Failure::Refused("the broker had no queue for the message".into())),
        CallResult::TimedOut => Err(Failure::NoAnswer),
        result => Ok(result),
    }
}
