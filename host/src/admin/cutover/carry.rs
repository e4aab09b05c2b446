//! Takes messages that no consumer is left for from an old queue to the new one. Each is acked only after its confirm.

use amqplug_core::frame::{Method, Properties, Table, flag};
use amqplug_core::policy::{CallRequest, CallResult, Disposition, OwnedMessage};

use super::calls::{Calls, Failure, LoginId, Side};
use super::inventory::text;

const BATCH: u64 = 64;
const BATCH_BYTES: usize = 4 << 20;
/// A refusal leaves those sent with it in doubt, so a message that invites one goes alone.
const LARGE: usize = 1 << 20;

pub struct Carrier<'a> {
    calls: &'a mut Calls,
    queue: &'a [u8],
    reader: LoginId,
    /// The login that the new group has taken a message from.
    writer: Option<LoginId>,
    /// A fanout exchange in front of the new queue, through which a message keeps its routing key.
    exchange: Option<(LoginId, Vec<u8>)>,
    carried: u64,
}

impl<'a> Carrier<'a> {
    /// Returns how many it has carried, and why that is not `most` if it failed.
    pub async fn run(calls: &'a mut Calls, queue: &'a [u8], reader: LoginId, most: u64) -> (u64, Option<Failure>) {
        let mut carrier = Self { calls, queue, reader, writer: None, exchange: None, carried: 0 };
        let failure = loop {
            match carrier.carry_batch(BATCH.min(most - carrier.carried)).await {
                Ok(true) if carrier.carried < most => {}
                outcome => break outcome.err(),
            }
        };
        if let Some((login, exchange)) = &carrier.exchange {
            // It is auto-delete, so at worst it goes with the queue.
            let _ =
                carrier.calls.ask(*login, Side::New, Method::ExchangeDelete { ticket: 0, exchange, flags: 0 }).await;
        }
        (carrier.carried, failure)
    }

    /// False if the queue was empty.
    async fn carry_batch(&mut self, most: u64) -> Result<bool, Failure> {
        let (receipts, messages): (Vec<_>, Vec<_>) = self.take(most).await?.into_iter().unzip();
        let mut confirmed = Vec::new();
        let outcome = self.publish(&messages, &mut confirmed).await;
        confirmed.resize(receipts.len(), false);
        self.carried += confirmed.iter().filter(|&&it| it).count() as u64;
        let settle = |(receipt, is_confirmed)| CallRequest::Settle {
            receipt,
            disposition: if is_confirmed { Disposition::Ack } else { Disposition::Requeue },
        };
        self.calls.make_all(self.reader, Side::Old, receipts.into_iter().zip(confirmed).map(settle).collect()).await;
        outcome.map(|()| !messages.is_empty())
    }

    async fn take(&mut self, most: u64) -> Result<Vec<(u64, OwnedMessage)>, Failure> {
        let (get, mut taken, mut bytes) = (Method::BasicGet { ticket: 0, queue: self.queue, flags: 0 }, Vec::new(), 0);
        while (taken.len() as u64) < most && bytes < BATCH_BYTES {
            let result;
            (self.reader, result) = match taken.is_empty() {
                true => self.calls.ask_as_anyone(self.reader, Side::Old, get).await?,
                false => (self.reader, self.calls.ask(self.reader, Side::Old, get).await?),
            };
            let CallResult::Got { receipt, message, .. } = result else { break };
            bytes += message.body.len();
            taken.push((receipt, message));
        }
        Ok(taken)
    }

    /// Adds to `confirmed` for each message that it has sent, and stops at the first failure.
    async fn publish(&mut self, mut messages: &[OwnedMessage], confirmed: &mut Vec<bool>) -> Result<(), Failure> {
        while let Some(first) = messages.first() {
            let is_ordinary = |it: &&OwnedMessage| {
                it.body.len() < LARGE && sender(it).is_none() && self.is_direct(it) == self.is_direct(first)
            };
            let (count, writer) = (messages.iter().take_while(is_ordinary).count(), self.writer);
            let results = match writer.filter(|_| count > 0) {
                Some(writer) => self.send(writer, &messages[..count]).await?,
                None => vec![self.send_alone(first).await],
            };
            confirmed.extend(results.iter().map(Result::is_ok));
            messages = &messages[results.len()..];
            results.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    /// A consumer's login may not be allowed to publish, and only its own user may send a message with a `user_id`.
    async fn send_alone(&mut self, message: &OwnedMessage) -> Result<(), Failure> {
        let user = sender(message);
        let mut outcome = Err(Failure::Refused(format!(
            "no client logs in as {:?}, a message's user_id",
            user.as_deref().unwrap_or_default()
        )));
        for login in self.calls.logins(self.writer.unwrap_or(self.reader)) {
            if user.as_ref().is_none_or(|user| *user == self.calls.user(login)) {
                outcome =
                    self.send(login, std::slice::from_ref(message)).await?.pop().unwrap_or(Err(Failure::NoAnswer));
                if !matches!(outcome, Err(Failure::Refused(_))) {
                    self.writer = Some(login);
                    break;
                }
            }
        }
        outcome
    }

    /// All of them go the same way.
    async fn send(&mut self, login: LoginId, messages: &[OwnedMessage]) -> Result<Vec<Result<(), Failure>>, Failure> {
        let exchange = if messages.iter().all(|it| self.is_direct(it)) { Vec::new() } else { self.exchange().await? };
        let publish = |message: &OwnedMessage| CallRequest::Publish {
            message: OwnedMessage { exchange: exchange.clone(), ..message.clone() },
            mandatory: true,
        };
        let results = self.calls.make_all(login, Side::New, messages.iter().map(publish).collect()).await;
        Ok(results.into_iter().map(|result| result.map(drop)).collect())
    }

    /// The default exchange takes it to this queue and no other.
    fn is_direct(&self, message: &OwnedMessage) -> bool {
        let headers = Properties::parse(&message.properties).ok().and_then(|it| it.headers);
        message.routing_key == self.queue && headers.is_none_or(|headers| headers.get("CC").is_none())
    }

    async fn exchange(&mut self) -> Result<Vec<u8>, Failure> {
        if let Some((_, name)) = &self.exchange {
            return Ok(name.clone());
        }
        let name = format!("amqplug.cutover.v1.carry.{:016x}", fastrand::u64(..));
        let (ticket, exchange, arguments) = (0, name.as_bytes(), Table::default());
        let declare =
            Method::ExchangeDeclare { ticket, exchange, kind: b"fanout", flags: flag::EXCHANGE_AUTO_DELETE, arguments };
        let (login, _) = self.calls.ask_as_anyone(self.reader, Side::New, declare).await?;
        self.exchange = Some((login, exchange.into()));
        let bind = Method::QueueBind { ticket, queue: self.queue, exchange, routing_key: b"", flags: 0, arguments };
        self.calls.ask_as_anyone(login, Side::New, bind).await?;
        Ok(name.into())
    }
}

fn sender(message: &OwnedMessage) -> Option<String> {
    Properties::parse(&message.properties).ok()?.user_id.map(text)
}
