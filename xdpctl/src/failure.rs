//! The ways that a command can end badly, each with its exit status.

use std::error::Error;
use std::io;
use std::process::ExitCode;

use tonic::{Code, Status};

use crate::output::{Output, complain};

pub enum Failure {
    /// Refused or failed.
    Failed(String),
    Usage(String),
    Unreachable(String),
    /// The answer has been printed, and this status is part of it.
    Answer(u8),
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub fn report(self, output: Output) -> ExitCode {
        let (status, message) = match self {
            Self::Failed(message) => (1, message),
            Self::Usage(message) => (2, message),
            Self::Unreachable(message) => (3, message),
            Self::Answer(status) => return status.into(),
        };
        complain("xdpctl", &message);
        if output.is_json() {
            let _ = output.json(&serde_json::json!({ "error": message }));
        }
        status.into()
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        match (status.source(), status.code()) {
            (Some(cause), _) => Self::Unreachable(format!(
                "the connection to xdpd broke, or was refused: {}",
                root_cause(cause)
            )),
            (None, Code::Unavailable) => Self::Unreachable(status.message().into()),
            (None, Code::Unimplemented) => {
                Self::Failed("this xdpd is too old for that; upgrade it".into())
            }
            (None, _) => Self::Failed(status.message().into()),
        }
    }
}

/// Of writing the output. A reader that has seen enough, like `head`, is no failure.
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
