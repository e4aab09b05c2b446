//! The processes that have taken this one's stores, and wait for their last state.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::control::answer_with;
use super::plugins::PluginAdmin;

/// Some fail to start. One more pushes out the oldest.
const MOST: usize = 8;
const LAST_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Successors(RefCell<VecDeque<UnixStream>>);

impl Successors {
    pub async fn add(&self, mut stream: UnixStream, plugins: &PluginAdmin) -> Result<()> {
        answer_with(&mut stream, plugins.handover().await?).await?;
        let mut all = self.0.borrow_mut();
        // A successor sends nothing more, so whatever can be read is its end.
        all.retain(|other| other.try_read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
        if all.len() == MOST {
            all.pop_front();
        }
        all.push_back(stream);
        Ok(())
    }

    pub async fn send_last(&self, plugins: &PluginAdmin) {
        let waiting = self.0.take();
        if !waiting.is_empty()
            && let Ok(handover) = plugins.handover().await
        {
            for mut stream in waiting {
                // It may be gone.
                let _ = timeout(LAST_WAIT, answer_with(&mut stream, &handover)).await;
            }
        }
    }
}
