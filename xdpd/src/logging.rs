//! The log on standard error, and lines for a person on standard output.

use std::io::{IsTerminal, Write, stderr, stdout};

use tracing::{Level, warn};
use xdpd_policy::error::one_line;

use crate::cli::LogFormat;

pub fn start(format: LogFormat) {
    let has_colour = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let log = tracing_subscriber::fmt().with_writer(stderr).with_max_level(Level::INFO);
    let log = log.with_target(false).log_internal_errors(false).with_ansi(has_colour);
    match format {
        LogFormat::Json => log.json().flatten_event(true).init(),
        // The journal stamps each line itself.
        LogFormat::Text if std::env::var_os("JOURNAL_STREAM").is_some() => {
            log.without_time().init()
        }
        LogFormat::Text => log.init(),
    }
}

/// Replaces the `current` problem, and logs it if it is new. Returns whether anything changed.
pub fn note_problem(current: &mut Option<String>, new: Option<String>) -> bool {
    let has_changed = new != *current;
    new.iter().filter(|_| has_changed).for_each(|problem| warn!("{problem}"));
    *current = new;
    has_changed
}

pub fn say(line: &str) {
    let _ = writeln!(stdout(), "{}", one_line(line));
}
