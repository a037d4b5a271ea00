//! Converts the daemon's errors to gRPC statuses.

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use xdpd_policy::error::{Error, Kind};
use xdpd_proto::CUTS_OFF_KEY;

pub trait OrStatus<T> {
    fn or_status(self) -> Result<T, Status>;
}

impl<T> OrStatus<T> for Result<T, Error> {
    fn or_status(self) -> Result<T, Status> {
        self.map_err(status)
    }
}

fn status(error: Error) -> Status {
    let code = match error.kind {
        Kind::Invalid => Code::InvalidArgument,
        Kind::NotFound => Code::NotFound,
        Kind::Exists => Code::AlreadyExists,
        Kind::Refused | Kind::CutsOff => Code::FailedPrecondition,
        Kind::Forbidden => Code::PermissionDenied,
        Kind::Exhausted => Code::ResourceExhausted,
        Kind::Conflict => Code::Aborted,
        Kind::Failed => Code::Internal,
    };
    // Truncate the message: it travels in a header, and clients limit the size of headers.
    let mut status = Status::new(code, error.message.chars().take(1500).collect::<String>());
    if error.kind == Kind::CutsOff {
        status.metadata_mut().insert(CUTS_OFF_KEY, MetadataValue::from_static("true"));
    }
    status
}
