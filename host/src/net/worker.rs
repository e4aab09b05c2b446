//! A worker's event loop: one future that owns the core and every socket.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use amqplug_core::{Core, Policy, Settings, Time};
use tokio::sync::mpsc;
use tokio::time::{Sleep, sleep_until};

use super::accept::Acceptor;
use super::balance::Assignment;
use super::dial::Dialer;
use super::handle::Command;
use super::handshakes::{Handshakes, log_refusal};
use super::ready::Flag;
use super::sockets::Sockets;
use super::taps::Taps;

const COMMANDS_PER_TURN: usize = 16;
/// How long handshakes and closing sockets may keep a worker whose core has finished.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Worker<P> {
    sockets: Sockets<P>,
    acceptor: Option<Acceptor>,
    /// Clients that the first worker accepted for this one.
    assignments: mpsc::Receiver<Assignment>,
    accepted: Vec<Assignment>,
    handshakes: Handshakes,
    handshake_timeout: Duration,
    /// Raised by new clients, their handshakes, and commands.
    arrivals: Arc<Flag>,
    taps: Taps,
    epoch: Instant,
    timer: Timer,
    exit_at: Option<Time>,
    /// Dropped last, because that tells the process that the worker has ended.
    commands: mpsc::Receiver<Command<P>>,
}

impl<P: Policy> Worker<P> {
    /// Only the task that awaits this may run it.
    pub async fn new(
        mut core: Core<P>,
        settings: &Settings,
        dialer: Arc<Dialer>,
        acceptor: Option<Acceptor>,
        assignments: mpsc::Receiver<Assignment>,
        commands: mpsc::Receiver<Command<P>>,
        epoch: Instant,
    ) -> Self {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        core.change_policy(|policy| policy.set_waker(waker.clone()));
        Self {
            sockets: Sockets::new(core, dialer, waker.clone()),
            acceptor,
            assignments,
            accepted: Vec::new(),
            handshakes: Handshakes::default(),
            handshake_timeout: settings.limits.handshake_timeout,
            arrivals: Flag::raised(waker),
            taps: Taps::default(),
            epoch,
            timer: Timer { sleep: Box::pin(sleep_until(epoch.into())), set_for: None },
            exit_at: None,
            commands,
        }
    }

    pub async fn run(mut self) {
        // A turn is bounded by its own rules. Tokio's budget would cut it short after 128 sockets.
        tokio::task::coop::unconstrained(poll_fn(|cx| self.turn(cx))).await;
    }

    /// The runtime looks for events once between two turns.
    fn turn(&mut self, cx: &mut Context) -> Poll<()> {
        let now = self.epoch.elapsed();
        self.sockets.core.advance(now);
        if let Some(waker) = self.arrivals.take() {
            let cx = &mut Context::from_waker(&waker);
            self.take_clients(cx);
            self.take_commands(cx);
        }
        self.sockets.serve_ready();
        loop {
            self.sockets.flush();
            self.sockets.core.end_turn();
            self.sockets.flush();
            // Last, so that the tasks that were just started will wake this one.
            if !self.sockets.poll_tasks(cx) {
                break;
            }
        }
        if !self.handshakes.is_empty() {
            self.handshakes.note_memory(self.sockets.core.has_memory_for_handshake(self.handshakes.len()), cx.waker());
        }
        self.taps.fan_out(&mut self.sockets.core);

        let mut deadline = self.sockets.core.next_deadline();
        if self.sockets.core.is_finished() {
            let exit_at = *self.exit_at.get_or_insert(now + EXIT_GRACE);
            if now >= exit_at || (self.handshakes.is_empty() && !self.sockets.is_lingering()) {
                return Poll::Ready(());
            }
            deadline = Some(exit_at);
        }
        match deadline {
            Some(deadline) if deadline <= now => cx.waker().wake_by_ref(),
            deadline => self.timer.wake_by(deadline.and_then(|time| self.epoch.checked_add(time)), cx),
        }
        Poll::Pending
    }

    fn take_commands(&mut self, cx: &mut Context) {
        for _ in 0..COMMANDS_PER_TURN {
            match self.commands.poll_recv(cx) {
                Poll::Pending | Poll::Ready(None) => return,
                Poll::Ready(Some(Command::Run(job))) => job(&mut self.sockets.core),
                Poll::Ready(Some(Command::Tap(sink))) => self.taps.add(sink, &mut self.sockets.core),
                Poll::Ready(Some(Command::Configure(config))) => {
                    // Dials that the old settings asked for need the old dialer.
                    self.sockets.flush();
                    self.handshake_timeout = config.settings.limits.handshake_timeout;
                    self.sockets.dialer = config.dialer;
                    self.sockets.core.reconfigure(config.settings);
                    if let Some(acceptor) = &mut self.acceptor {
                        acceptor.replace_listeners(config.listeners, &mut self.accepted);
                    }
                    self.take_clients(cx);
                }
            }
        }
        cx.waker().wake_by_ref();
    }

    fn take_clients(&mut self, cx: &mut Context) {
        match &mut self.acceptor {
            Some(acceptor) => acceptor.poll(cx, &mut self.accepted),
            None => {
                for _ in 0..self.assignments.max_capacity() {
                    let Poll::Ready(Some(assignment)) = self.assignments.poll_recv(cx) else { break };
                    self.accepted.push(assignment);
                }
                if self.accepted.len() == self.assignments.max_capacity() {
                    cx.waker().wake_by_ref();
                }
            }
        }
        for assignment in std::mem::take(&mut self.accepted) {
            self.admit(assignment);
        }
        while let Some((stream, peer, load)) = self.handshakes.next_finished(cx) {
            self.sockets.add_client(stream, peer, load);
        }
    }

    fn admit(&mut self, (incoming, load): Assignment) {
        let address = incoming.address;
        if !incoming.needs_handshake() {
            match incoming.admit_plain() {
                Ok((stream, peer)) => self.sockets.add_client(stream, peer, load),
                Err(error) => log_refusal(address, &error),
            }
        } else {
            let has_memory = self.sockets.core.has_memory_for_handshake(self.handshakes.len());
            self.handshakes.start((incoming, load), self.handshake_timeout, has_memory);
        }
    }
}

/// A timer that is only ever brought forward. Firing early costs one empty turn, which is less
/// than moving the timer in every turn.
struct Timer {
    sleep: Pin<Box<Sleep>>,
    set_for: Option<Instant>,
}

impl Timer {
    fn wake_by(&mut self, deadline: Option<Instant>, cx: &mut Context) {
        if self.sleep.is_elapsed() {
            self.set_for = None;
        }
        let Some(deadline) = deadline else { return };
        if self.set_for.is_none_or(|set_for| deadline < set_for) {
            self.set_for = Some(deadline);
            self.sleep.as_mut().reset(deadline.into());
            if self.sleep.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
    }
}
