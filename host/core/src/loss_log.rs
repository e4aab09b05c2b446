//! What an outage has cost. It touches clients by the thousand, so it is summed before it is logged.

#[derive(Clone, Copy)]
pub enum Lost {
    NoAckDeliveries,
    Publishes,
    Consumers,
    Declarations,
}

const WORDING: [&str; 4] = [
    "no-ack consumers lost their link, and with it any messages on the way",
    "publishes never reached a broker",
    "consumers cannot be restored",
    "queues, exchanges or bindings cannot be restored",
];

struct Sum {
    count: u64,
    first_client: u64,
    first_reason: String,
}

#[derive(Default)]
pub struct LossLog([Option<Sum>; WORDING.len()]);

impl LossLog {
    pub fn add(&mut self, what: Lost, count: u64, client: u64, reason: &str) {
        let first = || Sum { count: 0, first_client: client, first_reason: reason.into() };
        if count > 0 {
            self.0[what as usize].get_or_insert_with(first).count += count;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    pub fn flush(&mut self) {
        for (sum, wording) in self.0.iter_mut().zip(WORDING) {
            if let Some(Sum { count, first_client, first_reason }) = sum.take() {
                tracing::warn!(count, first_client, first_reason, "{wording}");
            }
        }
    }
}

impl Drop for LossLog {
    fn drop(&mut self) {
        self.flush();
    }
}
