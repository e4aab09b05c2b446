//! Stands in for the plugin host, which is not here yet.

use crate::plugin::{Chain, PluginSpec};

#[derive(serde::Serialize, serde::Deserialize)]
pub struct PluginRequest;

pub struct PluginAdmin;

impl PluginAdmin {
    pub fn start(
        _: Vec<PluginSpec>,
        workers: usize,
        _: &prometheus::Registry,
        _: std::time::Instant,
    ) -> anyhow::Result<(Self, Vec<Chain>)> {
        Ok((Self, (0..workers).map(|_| Chain).collect()))
    }
    pub fn attach(&self, _: Vec<crate::net::WorkerHandle<Chain>>) {}
    pub async fn handle(&self, _: PluginRequest) -> anyhow::Result<serde_json::Value> {
        anyhow::bail!("no plugin host")
    }
    pub async fn reload(&self, _: Vec<PluginSpec>) -> anyhow::Result<()> {
        Ok(())
    }
}
