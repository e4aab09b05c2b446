//! Stands in for the plugin host, which is not here yet.

use std::path::{Path, PathBuf};

#[derive(serde::Deserialize)]
pub struct PluginTable {}

#[derive(Clone)]
pub struct PluginSpec {
    pub name: String,
}

pub struct Chain;

impl crate::state::Policy for Chain {}

pub fn resolve(_: Vec<PluginTable>, _: &Path, _: &[PathBuf], _: bool) -> anyhow::Result<Vec<PluginSpec>> {
    Ok(Vec::new())
}
