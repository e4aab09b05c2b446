//! Keeps readers of a large HTTP body from each having a copy, which no limit on memory would count.

use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::Mutex;

/// A smaller body is made anew for each reader.
const LARGE: usize = 128 * 1024;
/// With the 15 s that a connection may last, that leaves about 15 MiB in copies.
const BYTES_A_SECOND: f64 = (1 << 20) as f64;
const LONGEST: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Recent(Mutex<Option<(Instant, Bytes)>>);

impl Recent {
    pub async fn get<E>(&self, make: impl Future<Output = Result<Bytes, E>>) -> Result<Bytes, E> {
        let mut last = self.0.lock().await;
        if let Some((_, body)) = last.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return Ok(body.clone());
        }
        *last = None;
        let body = make.await?;
        let until = Instant::now() + Duration::from_secs_f64(body.len() as f64 / BYTES_A_SECOND).min(LONGEST);
        *last = (body.len() >= LARGE).then(|| (until, body.clone()));
        Ok(body)
    }
}
