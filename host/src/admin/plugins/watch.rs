//! Reloads a plugin when its file changes. Polling follows renames, symbolic links and network
//! mounts alike, and a half-written file fails to load like any other broken one.

use std::collections::HashMap;
use std::time::Duration;

use tracing::warn;

use super::PluginAdmin;
use crate::plugin::{Fingerprint, Source};

/// A file must also have stayed the same for this long.
const POLL_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Seen {
    latest: Option<Fingerprint>,
    /// The state that was last tried, so that a broken file is reported once.
    tried: Option<Fingerprint>,
}

pub async fn run(admin: PluginAdmin) {
    let mut files = HashMap::<String, Seen>::new();
    loop {
        let running = admin.list().running.clone();
        let watched: Vec<_> = running
            .into_iter()
            .filter(|plugin| plugin.version.spec.watch && matches!(plugin.version.spec.source, Source::File(_)))
            .map(|plugin| (plugin.name().to_owned(), plugin.version.spec.source.clone(), plugin.fingerprint))
            .collect();
        files.retain(|name, _| watched.iter().any(|(other, ..)| other == name));
        if watched.is_empty() {
            admin.0.changed.notified().await;
            continue;
        }
        for (name, source, loaded) in watched {
            // A hung mount must not hang the health checks with it.
            let fingerprint = tokio::task::spawn_blocking(move || Fingerprint::of(&source)).await.unwrap_or_default();
            let seen = files.entry(name.clone()).or_default();
            let is_settled = std::mem::replace(&mut seen.latest, fingerprint) == fingerprint && fingerprint.is_some();
            if is_settled && fingerprint != loaded && fingerprint != seen.tried {
                seen.tried = fingerprint;
                let plugin = name.clone();
                if let Err(error) = admin.change(move |list| Ok(list.plan_refresh(&name))).await {
                    warn!(plugin, "its changed file was refused, and the old version goes on: {error:#}");
                }
            }
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}
