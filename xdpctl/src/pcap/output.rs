//! Opens the file that packets are written to.

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::failure::{Failure, Result};

pub fn refuse_terminal(out: &impl IsTerminal) -> Result {
    if out.is_terminal() {
        let advice = "pcapng is not for a terminal; give it a file, or add `| tcpdump -nr -`";
        return Err(Failure::Usage(advice.into()));
    }
    Ok(())
}

/// Opens the output without a buffer, so that a reader sees each packet at once.
pub fn create(path: &Path) -> Result<File> {
    if path == "-" {
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    let file = create_private(path).map_err(|cause| Failure::cannot("write", path, cause))?;
    refuse_terminal(&file)?;
    Ok(file)
}

/// Opens the file with permissions 0600, even if it exists, since a capture holds whole payloads.
fn create_private(path: &Path) -> io::Result<File> {
    const OWNER_ONLY: u32 = 0o600;
    let file =
        File::options().write(true).create(true).truncate(false).mode(OWNER_ONLY).open(path)?;
    // A named pipe, or a device such as /dev/null, keeps its permissions.
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(OWNER_ONLY)).map_err(|cause| {
            io::Error::other(format!(
                "its mode cannot be set to 0600 ({cause}); name another file, or give - and add `> FILE`"
            ))
        })?;
        file.set_len(0)?;
    }
    Ok(file)
}
