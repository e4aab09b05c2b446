//! Results and outcomes on their way to a worker's plugins. They come from the core and from other threads.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use amqplug_core::policy::{ClientInfo, OwnedMessage};

use super::quota::Permit;
use crate::plugin::bindings::{calls, outcomes};
use crate::plugin::shared::{SharedState, lock};

/// Whom a notice is for. It goes to whichever version has that name by then.
pub struct Recipient {
    pub plugin: Arc<SharedState>,
    pub client: Option<Arc<ClientInfo>>,
    /// Held until the plugin has been told, which bounds the inbox.
    pub permit: Permit,
}

pub struct Notice {
    pub to: Recipient,
    pub news: News,
    /// What the plugin can copy meanwhile.
    pub message: Option<OwnedMessage>,
}

pub enum News {
    Result(calls::Context, Box<calls::CallResult>),
    Outcome(outcomes::Report),
}

#[derive(Default)]
pub struct Inbox {
    notices: Mutex<VecDeque<Notice>>,
    is_filled: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Inbox {
    pub fn post(&self, notice: Notice) {
        let mut notices = lock(&self.notices);
        notices.push_back(notice);
        if !self.is_filled.swap(true, SeqCst) {
            lock(&self.waker).iter().for_each(Waker::wake_by_ref);
        }
    }

    pub fn set_waker(&self, waker: Waker) {
        *lock(&self.waker) = Some(waker);
    }

    #[inline]
    pub fn is_filled(&self) -> bool {
        self.is_filled.load(SeqCst)
    }

    pub fn len(&self) -> usize {
        lock(&self.notices).len()
    }

    pub fn pop(&self) -> Option<Notice> {
        let mut notices = lock(&self.notices);
        let notice = notices.pop_front();
        if notices.is_empty() {
            notices.shrink_to(16);
            self.is_filled.store(false, SeqCst);
        }
        notice
    }
}
