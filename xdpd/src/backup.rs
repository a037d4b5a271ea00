//! Makes a backup of all stored state while the daemon runs. `commands/restore.rs` reads it back.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use xdpd_policy::error::{Context, Result};

use crate::engine::Handle;
use crate::history::History;
use crate::store;

const PIECE_BYTES: u64 = 1 << 20;

/// Gives `emit` the backup piece by piece, until it returns false. Blocks.
pub fn make(
    engine: &Handle,
    history: &History,
    mut emit: impl FnMut(Vec<u8>) -> bool,
) -> Result<()> {
    let doing = format!("cannot prepare the backup in {}", std::env::temp_dir().display());
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().permissions(private).tempdir().context(&doing)?;
    let path = store::path_in(folder.path());
    fs::write(&path, engine.call_blocking(|engine| engine.store().image())?).context(&doing)?;
    store::add_history(&path, &history.image()?)?;
    let mut file = File::open(&path).context(&doing)?;
    loop {
        let mut piece = Vec::new();
        let length = file.by_ref().take(PIECE_BYTES).read_to_end(&mut piece).context(&doing)?;
        if length == 0 || !emit(piece) {
            return Ok(());
        }
    }
}
