//! How far a channel's close has come. It only moves down this list, and it enters `Releasing` once,
//! which is why the broker never gets a second channel.close.

use crate::close_reason::CloseReason;

/// Repeated closes that can wait for the first one's answer.
const MOST_CLOSE_OKS: u8 = 64;

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Closing {
    #[default]
    Open,
    /// It takes nothing new from the client, and runs what is queued.
    Draining(Replies),
    /// Its lanes are closing.
    Releasing(Replies),
    /// The same, after the client was denied a frame. It would misread any other but a close.
    Muted(Replies),
    /// The client has our channel.close. `crossed` if it has sent its own as well.
    AwaitingCloseOk { crossed: bool },
}

/// What the client is sent once the broker has let go.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Replies {
    close: Option<Box<CloseReason>>,
    close_oks: u8,
}

impl Replies {
    pub fn close(&self) -> Option<&CloseReason> {
        self.close.as_deref()
    }

    pub fn close_oks(&self) -> u8 {
        self.close_oks
    }
}

/// What follows from a close, by either side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    /// The release is to be queued behind what the client has sent.
    First,
    Again,
    /// The client's close crossed ours, and its close-ok, which frees the channel, may come next.
    AnswerNow,
}

impl Closing {
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open)
    }

    /// Nothing more runs on it.
    #[inline]
    pub fn is_released(&self) -> bool {
        !matches!(self, Self::Open | Self::Draining(_))
    }

    /// The client may be sent methods other than a close.
    #[inline]
    pub fn takes_methods(&self) -> bool {
        !matches!(self, Self::Muted(_) | Self::AwaitingCloseOk { .. })
    }

    pub fn is_muted(&self) -> bool {
        matches!(self, Self::Muted(_))
    }

    pub fn awaits_close_ok(&self) -> bool {
        matches!(self, Self::AwaitingCloseOk { .. })
    }

    fn replies(&self) -> Option<&Replies> {
        match self {
            Self::Draining(replies) | Self::Releasing(replies) | Self::Muted(replies) => Some(replies),
            Self::Open | Self::AwaitingCloseOk { .. } => None,
        }
    }

    /// The client has sent channel.close.
    #[inline]
    pub fn is_closed_by_client(&self) -> bool {
        matches!(self, Self::AwaitingCloseOk { crossed: true }) || self.replies().is_some_and(|it| it.close_oks > 0)
    }

    /// The client is going to be sent channel.close.
    pub fn has_error(&self) -> bool {
        self.replies().is_some_and(|replies| replies.close.is_some())
    }

    pub fn has_room_for_close(&self) -> bool {
        self.replies().is_none_or(|replies| replies.close_oks < MOST_CLOSE_OKS)
    }

    /// After crossed closes some libraries take our close-ok as the end, and never send theirs.
    pub fn may_reopen(&self) -> bool {
        matches!(self, Self::AwaitingCloseOk { crossed: true })
    }

    pub fn close_by_client(&mut self) -> Closed {
        if let Self::AwaitingCloseOk { crossed } = self {
            *crossed = true;
            return Closed::AnswerNow;
        }
        self.close(|replies| replies.close_oks += 1)
    }

    /// The client is told the first reason. There is none if its connection has ended.
    pub fn close_by_proxy(&mut self, reason: Option<Box<CloseReason>>) -> Closed {
        self.close(|replies| replies.close = replies.close.take().or(reason))
    }

    fn close(&mut self, note: impl FnOnce(&mut Replies)) -> Closed {
        match self {
            Self::Open => {
                let mut replies = Replies::default();
                note(&mut replies);
                *self = Self::Draining(replies);
                return Closed::First;
            }
            Self::Draining(replies) | Self::Releasing(replies) | Self::Muted(replies) => note(replies),
            Self::AwaitingCloseOk { .. } => {}
        }
        Closed::Again
    }

    /// True the one time that its lanes are to be closed.
    pub fn release(&mut self) -> bool {
        match self {
            Self::Open => *self = Self::Releasing(Replies::default()),
            Self::Draining(replies) => *self = Self::Releasing(std::mem::take(replies)),
            _ => return false,
        }
        true
    }

    /// For a channel that has been released.
    pub fn mute(&mut self) {
        if let Self::Releasing(replies) = self {
            *self = Self::Muted(std::mem::take(replies));
        }
    }

    /// The broker has let go. Returns what to send, after which the channel either awaits a close-ok or is over.
    pub fn finish(&mut self, client_is_open: bool) -> Replies {
        let (Self::Releasing(replies) | Self::Muted(replies)) = self else { return Replies::default() };
        let (close, close_oks) = (replies.close.take().filter(|_| client_is_open), replies.close_oks);
        replies.close_oks = 0;
        if close.is_some() {
            *self = Self::AwaitingCloseOk { crossed: close_oks > 0 };
        }
        Replies { close, close_oks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason(text: &str) -> Option<Box<CloseReason>> {
        Some(CloseReason::general(406, text))
    }

    #[test]
    fn it_is_released_once_however_it_is_closed() {
        let mut closing = Closing::Open;
        assert_eq!([closing.close_by_client(), closing.close_by_proxy(reason("a"))], [Closed::First, Closed::Again]);
        assert!(!closing.is_open() && !closing.is_released());
        assert_eq!([closing.release(), closing.release()], [true, false]);
        closing.mute();
        assert!(!closing.release());
        closing.finish(true);
        assert!(!closing.release());
    }

    #[test]
    fn each_close_of_the_client_gets_one_answer() {
        let mut closing = Closing::Open;
        while closing.has_room_for_close() {
            closing.close_by_client();
        }
        closing.release();
        assert_eq!(closing.finish(true), Replies { close: None, close_oks: MOST_CLOSE_OKS });
        assert!(!closing.awaits_close_ok());
        assert_eq!(closing.finish(true), Replies::default());
    }

    #[test]
    fn the_client_is_told_the_first_reason_and_owes_an_answer() {
        let mut closing = Closing::Open;
        for reason in [None, reason("first"), reason("second")] {
            closing.close_by_proxy(reason);
        }
        closing.release();
        assert_eq!(closing.finish(true).close, reason("first"));
        assert!(closing.awaits_close_ok() && !closing.takes_methods() && !closing.may_reopen());
        assert_eq!(closing.close_by_client(), Closed::AnswerNow);
        assert!(closing.may_reopen() && closing.is_closed_by_client());
    }

    #[test]
    fn a_client_that_has_gone_is_told_nothing() {
        let mut closing = Closing::Open;
        closing.close_by_proxy(reason("a"));
        closing.release();
        assert!(closing.finish(false).close().is_none() && !closing.awaits_close_ok());
    }

    #[test]
    fn a_muted_channel_still_gets_its_close() {
        let mut closing = Closing::Open;
        closing.close_by_proxy(reason("a"));
        closing.release();
        assert!(closing.takes_methods());
        closing.mute();
        assert!(!closing.takes_methods());
        assert_eq!(closing.finish(true).close, reason("a"));
    }
}
