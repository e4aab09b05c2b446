//! Which links each login has, who waits for one, and when and where to dial.

mod alarm;
mod backoff;
mod declares;
mod dialer;
mod login;
mod login_pool;
mod pools;
mod server_properties;

pub use declares::Signature;
pub use login::Login;
pub use login_pool::Pool;
pub use pools::{Dial, Ending, Pools};
