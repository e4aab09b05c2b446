//! `amqplug man`

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;

#[derive(clap::Args)]
pub struct Args {
    /// Where to put amqplug.1 and a page for each command
    folder: PathBuf,
}

pub fn run(Args { folder }: &Args) -> anyhow::Result<()> {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(super::Cli::command(), folder));
    written.with_context(|| format!("cannot write man pages in {}", folder.display()))
}
