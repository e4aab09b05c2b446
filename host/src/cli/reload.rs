//! `amqplug reload`

use super::ControlArgs;
use crate::admin::control::Request;

#[derive(clap::Args)]
pub struct Args {
    /// Also undo what `plugin load` and `plugin rollback` have changed
    #[arg(long)]
    reset_plugins: bool,
    #[command(flatten)]
    control: ControlArgs,
}

#[derive(serde::Deserialize)]
struct Reloaded {
    needs_restart: Vec<String>,
    #[serde(default)]
    kept_plugins: Vec<String>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let request = if args.reset_plugins { Request::ReloadResettingPlugins } else { Request::Reload };
    args.control.show(request, |Reloaded { needs_restart, kept_plugins }| {
        let notes = [
            ("these change only with a restart", needs_restart),
            ("these plugins stay as they were loaded by hand, unless you add --reset-plugins", kept_plugins),
        ];
        let notes = notes.iter().filter(|(_, names)| !names.is_empty());
        notes.fold("reloaded".to_owned(), |text, (note, names)| format!("{text}; {note}: {}", names.join(", "))) + "\n"
    })
}
