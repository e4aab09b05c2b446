//! A client's synchronous requests. One at a time is in flight on a channel, which rules out the
//! broker's races between a request and what follows it, and makes a retry keep its order.

use super::{Mode, REPLY_TO};
use crate::client::Notice;
use crate::client::input::check_request;
use crate::frame::{Method, MethodId, code, flag};
use crate::link::Awaited;
use crate::policy::{CloseOrigin, Direction, MethodVerdict};
use crate::{ChannelId, Core, LaneId, Policy, Time, Work};

const MOST_CONSUMERS: usize = 65_536;

pub struct Request {
    /// In the client's names, and never with no-wait, so that every request has an answer.
    pub payload: Vec<u8>,
    /// The client does not want the answer.
    pub quiet: bool,
    vetted: bool,
    /// How often its link was lost before the answer came.
    pub losses: u8,
    /// When the broker first refused it, after a loss, for a lock.
    pub locked_since: Option<Time>,
}

impl Request {
    pub fn new(mut method: Method) -> Self {
        let mut quiet = method.take_no_wait();
        if let Method::BasicRecoverAsync { flags } = method {
            (method, quiet) = (Method::BasicRecover { flags }, true);
        }
        Self { payload: method.to_vec(), quiet, vetted: false, losses: 0, locked_since: None }
    }

    pub fn id(&self) -> MethodId {
        MethodId::of(&self.payload)
    }

    pub fn method(&self) -> Option<Method<'_>> {
        Method::parse(&self.payload).ok()
    }

    /// From a queue, which direct reply-to is not.
    pub fn takes_messages(&self) -> bool {
        matches!(self.id(), MethodId::BASIC_CONSUME | MethodId::BASIC_GET)
            && self.method().and_then(Method::queue) != Some(REPLY_TO)
    }

    /// It takes a lock on a queue.
    pub fn is_exclusive(&self) -> bool {
        match self.method() {
            Some(Method::QueueDeclare { flags, .. }) => {
                flags & (flag::PASSIVE | flag::QUEUE_EXCLUSIVE) == flag::QUEUE_EXCLUSIVE
            }
            Some(Method::BasicConsume { flags, .. }) => flags & flag::CONSUME_EXCLUSIVE != 0,
            _ => false,
        }
    }

    /// Whether doing it twice is as good as doing it once.
    pub fn is_repeatable(&self) -> bool {
        match self.method() {
            Some(Method::BasicGet { flags, .. }) => flags & flag::GET_NO_ACK == 0,
            Some(Method::QueuePurge { .. } | Method::QueueDelete { .. } | Method::ExchangeDelete { .. }) => false,
            _ => true,
        }
    }
}

impl<P: Policy> Core<P> {
    /// Returns the request if it has to wait.
    pub(super) fn request(&mut self, id: ChannelId, mut request: Request) -> Option<Request> {
        if !request.vetted {
            self.fill_in_last_queue(id, &mut request);
            request = self.vet_request(id, request)?;
        }
        let mut method = Method::parse(&request.payload).ok()?;
        if let Err(notice) = self.check_consume(id, method) {
            self.mistake(id, &notice);
            return None;
        }
        let Some(lane) = self.lane_for_request(id, method) else { return Some(request) };
        if !self.fits_link(id, lane, request.payload.len(), method.id()) {
            return None;
        }
        match method {
            Method::BasicConsume { .. } => self.sync_qos(lane, self.census.channels[id].qos),
            Method::QueueDeclare { flags, .. } if flags & flag::QUEUE_EXCLUSIVE != 0 => {
                self.links[self.lanes[lane].link].tainted = true;
            }
            _ => {}
        }
        let alias = method.queue().and_then(|queue| self.broker_name(id, queue));
        if let (Some(queue), Some(alias)) = (method.queue_mut(), &alias) {
            let name = std::mem::replace(queue, alias);
            // Replies to a queue that is bound under its own name now come to its new one as well.
            let mut twin = method;
            if let Method::QueueBind { routing_key, .. } | Method::QueueUnbind { routing_key, .. } = &mut twin
                && *routing_key == name
            {
                *routing_key = alias;
                self.send_request(lane, &twin, Awaited::Routine);
            }
        }
        self.send_request(lane, &method, Awaited::Client);
        self.census.channels[id].request = Some(Box::new(request));
        None
    }

    pub(crate) fn broker_name(&self, id: ChannelId, queue: &[u8]) -> Option<Vec<u8>> {
        self.census.clients[self.census.channels[id].client].renames()?.broker_name(queue).map(<[u8]>::to_vec)
    }

    /// The broker remembers the last declared queue per lane, and so would forget it in a move.
    fn fill_in_last_queue(&self, id: ChannelId, request: &mut Request) {
        let (Some(last), Some(mut method)) = (&self.census.channels[id].last_queue, request.method()) else { return };
        match &mut method {
            Method::QueueDeclare { .. } => return,
            Method::QueueBind { queue: [], routing_key: key @ [], .. }
            | Method::QueueUnbind { queue: [], routing_key: key @ [], .. } => *key = last,
            _ => {}
        }
        if let Some(queue @ []) = method.queue_mut() {
            *queue = last;
            request.payload = method.to_vec();
        }
    }

    fn vet_request(&mut self, id: ChannelId, mut request: Request) -> Option<Request> {
        request.vetted = true;
        let (channel, about) = (&self.census.channels[id], request.id());
        let refusal = match self.verdict_on(channel.client, channel.number, Direction::ToBroker, &request.payload) {
            MethodVerdict::Forward => None,
            MethodVerdict::Refuse(reply) => Some(Box::new(Notice { reply, about })),
            MethodVerdict::Replace(payload) => match self.check_replacement(about, &payload) {
                Some(method) => {
                    request.payload = Request::new(method).payload;
                    None
                }
                None => Some(Notice::error(code::PRECONDITION_FAILED, about, "a plugin's replacement is not valid")),
            },
        };
        if let Some(notice) = refusal {
            self.fail_channel(id, notice, CloseOrigin::Plugin);
        }
        self.obey_orders();
        (!self.census.channels[id].ending.releasing).then_some(request)
    }

    fn check_replacement<'a>(&self, original: MethodId, payload: &'a [u8]) -> Option<Method<'a>> {
        let replaceable =
            matches!(original, MethodId(40, 10 | 30 | 40) | MethodId(50, 10 | 20 | 50) | MethodId(60, 10 | 20));
        let method = Method::parse_checked(payload, self.settings.limits.table_depth).ok()?;
        (replaceable && method.id() == original && check_request(method).is_ok()).then_some(method)
    }

    fn check_consume(&self, id: ChannelId, method: Method) -> Result<(), Box<Notice>> {
        let (Method::BasicConsume { tag, .. }, consumers) = (method, &self.census.channels[id].consumers) else {
            return Ok(());
        };
        let detail = if consumers.contains_key(tag) {
            format!("attempt to reuse consumer tag '{}'", String::from_utf8_lossy(tag))
        } else if consumers.len() >= MOST_CONSUMERS {
            format!("reached the maximum of {MOST_CONSUMERS} consumers on a channel")
        } else {
            return Ok(());
        };
        Err(Notice::error(code::NOT_ALLOWED, method.id(), detail))
    }

    fn lane_for_request(&mut self, id: ChannelId, method: Method) -> Option<LaneId> {
        let pin = self.pin_for(id, method);
        if let Some(pin) = pin {
            self.pin(id, pin);
        }
        let takes_deliveries = matches!(
            method,
            Method::BasicConsume { .. } | Method::BasicGet { .. } | Method::BasicRecover { .. } | Method::TxSelect {}
        );
        if takes_deliveries && pin.is_some() && self.census.channels[id].side_lane.is_some() {
            self.evict_shared_consumers(id);
            self.work.push_back(Work::Channel(id));
            return None;
        }
        match method {
            Method::BasicConsume { .. } => self.lane_for_consumers(id),
            Method::BasicCancel { .. } | Method::BasicQos { .. } if self.census.channels[id].side_lane.is_some() => {
                self.lane_for_consumers(id)
            }
            _ => self.main_lane(id),
        }
    }

    /// Ends the request in flight and returns it, unless the channel has failed meanwhile.
    pub(super) fn take_request(&mut self, id: ChannelId) -> Option<Box<Request>> {
        self.work.push_back(Work::Channel(id));
        let channel = &mut self.census.channels[id];
        channel.request.take().filter(|_| !channel.ending.releasing)
    }

    pub(crate) fn answered(&mut self, id: ChannelId, lane: LaneId, answer: Method) {
        let Some(request) = self.take_request(id) else { return };
        let Some(asked) = request.method() else { return };
        let known_as = self.client_name_in(id, answer);
        let mut answer = answer;
        if let (Method::QueueDeclareOk { queue, .. }, Some(name)) = (&mut answer, &known_as) {
            *queue = name;
        }
        self.record_settings(id, lane, asked, answer);
        self.record_topology(id, asked, answer);
        if !request.quiet {
            self.tell(id, &answer);
        }
        // A consumer whose consume-ok was refused is unknown to its client, and must be sent nothing.
        let channel = &self.census.channels[id];
        if let (Method::BasicConsumeOk { tag }, true) = (answer, channel.ending.muted) {
            channel.consumers.get(tag).copied().and_then(|consumer| self.remove_consumer(consumer));
        }
    }

    fn client_name_in(&self, id: ChannelId, answer: Method) -> Option<Vec<u8>> {
        let Method::QueueDeclareOk { queue, .. } = answer else { return None };
        self.census.clients[self.census.channels[id].client].renames()?.client_name(queue).map(<[u8]>::to_vec)
    }

    fn record_settings(&mut self, id: ChannelId, lane: LaneId, asked: Method, answer: Method) {
        let channel = &mut self.census.channels[id];
        match (asked, answer) {
            (_, Method::QueueDeclareOk { queue, .. }) => channel.last_queue = Some(queue.into()),
            (Method::BasicQos { prefetch, flags, .. }, _) => {
                channel.qos.apply(prefetch, flags & flag::QOS_GLOBAL != 0);
                self.lanes[lane].qos.apply(prefetch, flags & flag::QOS_GLOBAL != 0);
            }
            (Method::ConfirmSelect { .. }, _) => channel.mode = Mode::Confirm,
            (Method::TxSelect {}, _) => channel.mode = Mode::Transaction,
            (Method::TxCommit {}, _) => self.commit(id),
            (Method::TxRollback {}, _) => self.roll_back(id),
            (Method::BasicRecover { .. }, _) => {
                channel.lost_up_to = 0;
                self.forget_unacked(id);
            }
            (Method::BasicConsume { .. }, Method::BasicConsumeOk { tag }) => self.add_consumer(id, tag, asked),
            (Method::BasicCancel { tag, .. }, _) => {
                if let Some(&consumer) = channel.consumers.get(tag) {
                    self.consumer_cancelled(consumer, false);
                }
            }
            _ => {}
        }
        self.lanes[lane].mode = self.census.channels[id].mode;
    }
}
