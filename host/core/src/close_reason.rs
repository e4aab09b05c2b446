//! The arguments of a channel.close or connection.close.

use std::fmt::Display;

use crate::frame::{Method, MethodId, code};
use crate::policy::Reply;

/// The result of a check whose failure closes a channel or a connection.
pub type Checked<T = ()> = Result<T, Box<CloseReason>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloseReason {
    pub reply: Reply,
    /// The method that caused it, or 0/0.
    pub about: MethodId,
}

impl CloseReason {
    pub fn new(reply: Reply, about: MethodId) -> Box<Self> {
        Box::new(Self { reply, about })
    }

    pub fn of(reply: Reply) -> Box<Self> {
        Self::new(reply, MethodId::default())
    }

    /// The text starts with the name of the code, which some libraries go by.
    #[cold]
    pub fn error(code: u16, about: MethodId, detail: impl Display) -> Box<Self> {
        Self::new(Reply::new(code, format!("{} - {detail}", code::name(code))), about)
    }

    pub fn general(code: u16, detail: impl Display) -> Box<Self> {
        Self::error(code, MethodId::default(), detail)
    }

    pub fn received(code: u16, text: &[u8], class: u16, method: u16) -> Box<Self> {
        Self::new(Reply::new(code, String::from_utf8_lossy(text)), MethodId(class, method))
    }

    pub fn channel_close(&self) -> Method<'_> {
        let MethodId(class, method) = self.about;
        Method::ChannelClose { code: self.reply.code, text: self.reply.text.as_bytes(), class, method }
    }

    pub fn connection_close(&self) -> Method<'_> {
        let MethodId(class, method) = self.about;
        Method::ConnectionClose { code: self.reply.code, text: self.reply.text.as_bytes(), class, method }
    }
}
