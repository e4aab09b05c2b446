//! One file for each kind of event on a channel. A handler has no state: it asks the channel's parts
//! what to do, and sends what they return.

pub mod batch;
pub mod consume;
pub mod deliver;
pub mod lane_loss;
mod measure;
pub mod moves;
pub mod publish;
pub mod redeliver;
pub mod request;
pub mod run;
pub mod settle;
pub mod stand_in;
