//! Makes one plugin's calls to the broker for one client.
//!
//! A caller is a client of the core like any other, with no real socket. So its frames are checked, placed
//! and bounded as an application's are. It is never held: after a loss it logs in again and repeats what is open.

mod conversation;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::frame::code;
use crate::id::{ClientId, Time};
use crate::policy::{Call, CallResult, ClientInfo};
use conversation::{Conversation, Heard};

/// So that a busy client's calls do not each cost a channel at the broker.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Long enough for the next of the publishes that wait behind a ticket.
const IDLE_TIMEOUT_IN_SHUTDOWN: Duration = Duration::from_millis(100);
/// After this many losses in a row under its calls, it may be their cause.
const SUSPECT_AFTER: u32 = 2;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);

pub struct Caller {
    client: Arc<ClientInfo>,
    /// By numbers that rise on each worker, with their deadlines.
    calls: BTreeMap<u64, (Call, Time)>,
    deadlines: BTreeSet<(Time, u64)>,
    conversation: Option<Conversation>,
    retry_at: Time,
    retry_after: Duration,
    used_at: Time,
    losses: u32,
}

/// What a caller needs next.
#[derive(Debug, PartialEq, Eq)]
pub enum Need {
    LogIn,
    /// To be reviewed again then.
    Wait(Time),
    End,
}

impl Caller {
    pub fn new(client: Arc<ClientInfo>) -> Self {
        let (calls, deadlines) = Default::default();
        Self {
            client,
            calls,
            deadlines,
            conversation: None,
            retry_at: Time::ZERO,
            retry_after: FIRST_RETRY,
            used_at: Time::ZERO,
            losses: 0,
        }
    }

    pub fn client(&self) -> &Arc<ClientInfo> {
        &self.client
    }

    /// That is its client as it is now, in another group.
    pub fn is_left_behind_by(&self, client: &ClientInfo) -> bool {
        self.client.login.as_ref().map(|it| &it.group) != client.login.as_ref().map(|it| &it.group)
    }

    pub fn follow(&mut self, client: Arc<ClientInfo>) {
        (self.client, self.retry_at) = (client, Time::ZERO);
    }

    /// Its own place among the core's clients, while it has one.
    pub fn id(&self) -> Option<ClientId> {
        self.conversation.as_ref().map(Conversation::id)
    }

    /// Its calls are to be made on a link of their own.
    pub fn is_suspect(&self) -> bool {
        self.losses >= SUSPECT_AFTER
    }

    pub fn add(&mut self, number: u64, call: Call, deadline: Time) {
        self.deadlines.insert((deadline, number));
        self.calls.insert(number, (call, deadline));
    }

    pub fn logged_in(&mut self, id: ClientId, frame_max: u32) {
        self.conversation = Some(Conversation::new(id, frame_max));
    }

    /// Ends the calls that are overdue.
    pub fn review(&mut self, now: Time, stopping: bool) -> Need {
        while let Some(&(_, number)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.finish(number, CallResult::TimedOut, now);
        }
        let receipt = self.conversation.as_mut().and_then(|it| it.expire_receipts(now));
        let due = self.deadlines.first().map(|&(deadline, _)| deadline).into_iter().chain(receipt).min();
        let idle_until = self.used_at + if stopping { IDLE_TIMEOUT_IN_SHUTDOWN } else { IDLE_TIMEOUT };
        match (due, &self.conversation) {
            (Some(_), None) if now >= self.retry_at => Need::LogIn,
            (Some(due), None) => Need::Wait(due.min(self.retry_at)),
            (Some(due), Some(_)) => Need::Wait(due),
            (None, Some(_)) if now < idle_until => Need::Wait(idle_until),
            (None, _) => Need::End,
        }
    }

    /// What it has to say next. A call is written only when those before it have been read.
    pub fn output(&mut self, now: Time) -> &[u8] {
        while let Some(conversation) = self.conversation.as_mut().filter(|it| it.output().is_empty())
            && let Some((&number, (call, deadline))) = self.calls.range(conversation.next_call()..).next()
        {
            if let Some(result) = conversation.write(number, &call.request, *deadline) {
                self.finish(number, result, now);
            }
        }
        self.conversation.as_ref().map_or(&[], Conversation::output)
    }

    pub fn sent(&mut self, count: usize) {
        self.conversation.iter_mut().for_each(|conversation| conversation.sent(count));
    }

    /// Takes whole frames. False if its connection is over.
    pub fn receive(&mut self, mut bytes: &[u8], now: Time) -> bool {
        while let Some(heard) = self.conversation.as_mut().and_then(|it| it.read(&mut bytes)) {
            match heard {
                Heard::Results(results) => {
                    for (number, result) in results {
                        (self.retry_after, self.losses) = (FIRST_RETRY, 0);
                        self.finish(number, result, now);
                    }
                }
                Heard::Close(reply) if reply.code == code::CONNECTION_FORCED => return false,
                Heard::Close(reply) => {
                    self.fail_all(&CallResult::Refused(reply), now);
                    return false;
                }
            }
        }
        true
    }

    /// A shutdown does not wait for a broker to come back.
    pub fn disconnected(&mut self, now: Time, stopping: bool) {
        let next_call = self.conversation.take().map_or(0, |conversation| conversation.next_call());
        self.losses = self.losses.saturating_add(self.calls.range(..next_call).next().is_some().into());
        self.retry_at = now + self.retry_after;
        self.retry_after = SLOWEST_RETRY.min(2 * self.retry_after);
        if stopping {
            self.fail_all(&CallResult::TimedOut, now);
        }
    }

    fn fail_all(&mut self, result: &CallResult, now: Time) {
        while let Some(&number) = self.calls.keys().next() {
            self.finish(number, result.clone(), now);
        }
    }

    fn finish(&mut self, number: u64, result: CallResult, now: Time) {
        if let Some((call, deadline)) = self.calls.remove(&number) {
            self.deadlines.remove(&(deadline, number));
            self.used_at = now;
            (call.on_result)(result);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::frame::Method;
    use crate::policy::{CallRequest, OwnedMessage, Reply};
    use crate::testing::{frame, ms};

    /// With two publishes, due after 100 and 200 ms, that have been written.
    fn caller() -> (Caller, mpsc::Receiver<(u64, CallResult)>) {
        let (mut caller, (sender, results)) = (Caller::new(Arc::default()), mpsc::channel());
        for number in [1, 2] {
            let (sender, request) =
                (sender.clone(), CallRequest::Publish { message: OwnedMessage::default(), mandatory: false });
            let on_result = Box::new(move |result| sender.send((number, result)).unwrap());
            caller.add(
                number,
                Call { client: Arc::default(), author: 0, request, timeout: ms(0), on_result },
                ms(100 * number),
            );
        }
        assert_eq!(caller.review(ms(0), false), Need::LogIn);
        log_in(&mut caller);
        (caller, results)
    }

    fn log_in(caller: &mut Caller) {
        caller.logged_in(ClientId::default(), 4096);
        while let count @ 1.. = caller.output(ms(0)).len() {
            caller.sent(count);
        }
    }

    #[test]
    fn after_a_loss_only_open_calls_are_made_again() {
        let (mut caller, results) = caller();
        assert!(caller.receive(&frame(1, Method::BasicAck { delivery_tag: 1, flags: 0 }), ms(1)));
        caller.disconnected(ms(1), false);
        assert_eq!([ms(1), ms(21)].map(|now| caller.review(now, false)), [Need::Wait(ms(21)), Need::LogIn]);
        log_in(&mut caller);
        assert!(caller.receive(&frame(1, Method::BasicNack { delivery_tag: 1, flags: 0 }), ms(30)));
        assert_eq!(results.try_iter().collect::<Vec<_>>(), [(1, CallResult::Done), (2, CallResult::Nacked)]);
        assert_eq!(
            [false, true].map(|stopping| caller.review(ms(30), stopping)),
            [2030, 130].map(|due| Need::Wait(ms(due)))
        );
        assert_eq!(caller.review(ms(130), true), Need::End);
    }

    #[test]
    fn a_call_ends_once_at_its_deadline_or_with_its_channel() {
        let (mut caller, results) = caller();
        assert_eq!(caller.review(ms(100), false), Need::Wait(ms(200)));
        assert!(caller.receive(&frame(1, Method::BasicAck { delivery_tag: 1, flags: 0 }), ms(101)));
        assert!(
            !caller.receive(&frame(1, Method::ChannelClose { code: 404, text: b"no", class: 0, method: 0 }), ms(101))
        );
        let expected = [(1, CallResult::TimedOut), (2, CallResult::Refused(Reply::new(404, "no")))];
        assert_eq!(results.try_iter().collect::<Vec<_>>(), expected);
    }
}
