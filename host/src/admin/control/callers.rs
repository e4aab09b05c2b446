//! The callers on the control socket. None can keep another from an answer.

use std::collections::VecDeque;
use std::rc::Rc;

use tokio::net::UnixStream;
use tokio::task::{AbortHandle, JoinSet};

use super::{Request, session};
use crate::admin::proxy::Proxy;

/// One more ends the oldest.
const MOST_UNFINISHED: usize = 64;
/// Past this, a request is refused, unless it is for the status, which takes no time.
const MOST_SESSIONS: usize = 256;

#[derive(Default)]
pub struct Callers {
    /// Those whose request has not arrived.
    unfinished: JoinSet<Option<(UnixStream, Request)>>,
    oldest_first: VecDeque<AbortHandle>,
    sessions: JoinSet<()>,
}

impl Callers {
    pub fn add(&mut self, stream: UnixStream) {
        self.oldest_first.retain(|task| !task.is_finished());
        self.oldest_first.push_back(self.unfinished.spawn_local(session::read_request(stream)));
        if self.oldest_first.len() > MOST_UNFINISHED {
            self.oldest_first.pop_front().iter().for_each(AbortHandle::abort);
        }
    }

    /// Starts a session whose request has arrived, or forgets one that has ended. It can be cancelled.
    pub async fn advance(&mut self, proxy: &Rc<Proxy>) {
        tokio::select! {
            Some(read) = self.unfinished.join_next() => match read {
                Ok(Some((stream, request))) if self.sessions.len() < MOST_SESSIONS || matches!(request, Request::Status) => {
                    self.sessions.spawn_local(session::run(stream, request, proxy.clone()));
                }
                Ok(Some((stream, _))) => session::refuse(&stream, format!("the proxy is answering {MOST_SESSIONS} other commands")),
                Ok(None) | Err(_) => {}
            },
            Some(_) = self.sessions.join_next() => {}
            else => std::future::pending().await,
        }
    }
}
