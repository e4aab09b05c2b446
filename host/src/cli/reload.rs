//! `amqplug reload`

use super::ControlArgs;
use crate::admin::control::Request;

#[derive(serde::Deserialize)]
struct Reloaded {
    needs_restart: Vec<String>,
}

pub fn run(control: &ControlArgs) -> anyhow::Result<()> {
    control.show(Request::Reload, |Reloaded { needs_restart }| match &needs_restart[..] {
        [] => "reloaded\n".into(),
        settings => format!("reloaded; these change only with a restart: {}\n", settings.join(", ")),
    })
}
