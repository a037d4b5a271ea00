//! `xdpctl backup`

use std::io::Write;
use std::path::Path;

use tempfile::NamedTempFile;
use xdpd_proto::v1::BackupRequest;

use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::{Output, plain};

/// An earlier backup at `path` is replaced only once the new one is complete and on disk.
pub async fn run(mut client: Client, output: Output, path: &Path) -> Result {
    let shown = path.display().to_string();
    let failed = |cause| Failure::cannot("write", path, cause);
    if path == "-" || path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Failure::Failed(format!("{shown} is no regular file; name one")));
    }
    let path = std::path::absolute(path).map_err(failed)?;
    // The temporary file is created with permissions 0600.
    let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(failed)?;
    let (mut pieces, mut bytes) = (client.backup(BackupRequest {}).await?.into_inner(), 0);
    while let Some(piece) = pieces.message().await? {
        draft.write_all(&piece.data).map_err(failed)?;
        bytes += piece.data.len();
    }
    draft.as_file().sync_all().map_err(failed)?;
    draft.persist(&path).map_err(|cause| failed(cause.error))?;
    let summary = serde_json::json!({ "file": shown, "bytes": bytes });
    Ok(output.show(&summary, |_| format!("wrote {bytes} bytes to {}\n", plain(&shown)))?)
}
