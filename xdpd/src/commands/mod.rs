//! The binary's commands: `serve`, which is the daemon, and the ones that do a job and exit.

mod check;
mod cleanup;
mod docs;
mod restore;
mod serve;

use std::io::{Write, stderr};
use std::process::ExitCode;

use clap::Parser;
use xdpd_policy::error::one_line;

use crate::cli::{Cli, LogFormat};
use crate::config::Source;
use crate::logging;
pub use check::check_text;

/// Parses the command line, runs the command, and returns the exit status.
pub fn main() -> ExitCode {
    xdpd_host::memory::fix_thresholds();
    let cli = Cli::parse();
    logging::start(cli.log_format);
    let outcome = match (&cli.generate_docs, &cli.restore) {
        (Some(dir), _) => docs::generate_docs(dir),
        (_, Some(backup)) => restore::restore(&cli, backup),
        _ if cli.check => check::check(&Source::new(&cli.config, cli.base_dir.as_deref())),
        _ if cli.cleanup => cleanup::clean_up(&cli),
        _ => serve::serve(&cli),
    };
    let Err(cause) = outcome else { return ExitCode::SUCCESS };
    match cli.log_format {
        LogFormat::Json => tracing::error!("{cause}"),
        LogFormat::Text => drop(writeln!(stderr(), "xdpd: {}", one_line(&cause.message))),
    }
    ExitCode::FAILURE
}
