//! Man pages and shell completions, for packaging.

use std::path::Path;

use clap_complete::Shell;

use crate::failure::Result;
use crate::global_flags;

pub fn generate(dir: &Path) -> Result {
    clap_mangen::generate_to(global_flags::command(), dir)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut global_flags::command(), "xdpctl", dir)?;
    }
    Ok(())
}
