//! `xdpd --generate-docs`: the man page and the shell completions.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use xdpd_policy::error::{Context, Result};

use crate::cli::Cli;

pub fn generate_docs(dir: &Path) -> Result<()> {
    let write = || {
        clap_mangen::generate_to(Cli::command(), dir)?;
        [Shell::Bash, Shell::Fish, Shell::Zsh].into_iter().try_for_each(|shell| {
            clap_complete::generate_to(shell, &mut Cli::command(), "xdpd", dir).map(drop)
        })
    };
    write().context(format_args!("cannot write into {}", dir.display()))
}
