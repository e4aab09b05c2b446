//! The clients and channels of one worker, and the read-only views of them that plugins get.

use std::sync::Arc;

use super::Time;
use super::policy::{ClientInfo, ConsumerQuery, ConsumerView};

#[derive(Default)]
pub struct Census {}

impl Census {
    pub fn client(&self, _id: u64) -> Option<&Arc<ClientInfo>> {
        todo!()
    }

    pub fn clients_after(&self, _after: u64, _limit: usize) -> Vec<&Arc<ClientInfo>> {
        todo!()
    }

    pub fn consumers(&self, _now: Time, _query: ConsumerQuery) -> Vec<ConsumerView> {
        todo!()
    }
}
