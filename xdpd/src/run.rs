//! Parses the command line, runs the command, and returns the exit status.

use std::io::{Write, stderr};
use std::process::ExitCode;

use clap::Parser;
use xdpd_policy::error::one_line;

use crate::cli::{Cli, LogFormat};
use crate::commands::{check, clean_up, generate_docs, restore, serve};
use crate::config::Source;
use crate::logging;

pub fn main() -> ExitCode {
    xdpd_host::memory::fix_thresholds();
    let cli = Cli::parse();
    logging::start(cli.log_format);
    let outcome = match (&cli.generate_docs, &cli.restore) {
        (Some(dir), _) => generate_docs(dir),
        (_, Some(backup)) => restore(&cli, backup),
        _ if cli.check => check(&Source::new(&cli.config, cli.base_dir.as_deref())),
        _ if cli.cleanup => clean_up(&cli),
        _ => serve(&cli),
    };
    let Err(cause) = outcome else { return ExitCode::SUCCESS };
    match cli.log_format {
        LogFormat::Json => tracing::error!("{cause}"),
        LogFormat::Text => drop(writeln!(stderr(), "xdpd: {}", one_line(&cause.message))),
    }
    ExitCode::FAILURE
}
