//! The ways that a command can end badly, each with its exit status.

use std::error::Error;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use heck::ToShoutySnakeCase;
use tonic::{Code, Status};

use crate::output::{Output, complain};

pub enum Failure {
    /// The daemon refused the request, or xdpctl knows that it would.
    Refused(Code, String),
    /// Something failed on this side, such as reading a file.
    Failed(String),
    Usage(String),
    Unreachable(String),
    /// The command has printed its answer, and the exit status is part of it, as in `set test`.
    Answer(u8),
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

const USAGE: u8 = 2;

impl Failure {
    /// For example, "cannot read PATH: CAUSE".
    pub fn cannot(verb: &str, path: &Path, cause: io::Error) -> Self {
        Self::Failed(format!("cannot {verb} {}: {cause}", path.display()))
    }

    pub fn report(self, output: Output) -> ExitCode {
        let (status, code, message) = match self {
            Self::Refused(code, message) => (1, code, message),
            Self::Failed(message) => (1, Code::Unknown, message),
            Self::Usage(message) => (USAGE, Code::InvalidArgument, message),
            Self::Unreachable(message) => (3, Code::Unavailable, message),
            Self::Answer(status) => return status.into(),
        };
        complain("xdpctl", &message);
        end(status, code, &message, output)
    }
}

/// Prints a command-line error, or the help or version text, which clap also returns as an error.
pub fn report_usage(cause: &clap::Error, output: Output) -> ExitCode {
    let _ = cause.print();
    if !cause.use_stderr() {
        return ExitCode::SUCCESS;
    }
    let text = cause.to_string();
    let message = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    end(USAGE, Code::InvalidArgument, message.trim_end(), output)
}

fn end(status: u8, code: Code, message: &str, output: Output) -> ExitCode {
    if output.is_json() {
        // gRPC spells its codes like `NOT_FOUND`.
        let code = format!("{code:?}").to_shouty_snake_case();
        let error = serde_json::json!({ "error": message, "code": code, "exit_status": status });
        let _ = output.json(&error);
    }
    status.into()
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        match (status.source().map(root_cause), status.code()) {
            (Some(cause), _) => {
                Self::Unreachable(format!("the connection to xdpd broke, or was refused: {cause}"))
            }
            (None, Code::Unavailable) => Self::Unreachable(status.message().into()),
            (None, code @ Code::Unimplemented) => {
                Self::Refused(code, "this xdpd is too old for that; upgrade it".into())
            }
            (None, code) => Self::Refused(code, status.message().into()),
        }
    }
}

/// For errors in writing the output. A pipe closed by its reader, such as `head`, is no failure.
impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Self::Answer(0),
            _ => Self::Failed(format!("cannot write the output: {cause}")),
        }
    }
}

pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
