//! `xdpd --restore`: puts back the state and the config that `xdpctl backup` has saved.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Component, Path};

use nix::unistd::Group;
use tempfile::NamedTempFile;
use tracing::warn;
use xdpd_policy::FileLayer;
use xdpd_policy::error::{Context, Kind, Result, error, one_line};

use crate::cli::Cli;
use crate::config::Source;
use crate::host;
use crate::logging::say;
use crate::store::{self, Store};

/// The folder that keeps the replaced databases, and the ending of a replaced config file.
const REPLACED: &str = "before-restore";
/// The service's group, which has to read the config.
const GROUP: &str = "xdpd";

pub fn restore(cli: &Cli, backup: &Path) -> Result<()> {
    let dir = &cli.state_dir;
    let doing = format!("cannot restore into {}", dir.display());
    // It stays open, which keeps a daemon from starting meanwhile. A damaged one is no obstacle.
    let present = match store::path_in(dir).exists().then(|| Store::open(dir)) {
        Some(Err(cause)) if cause.kind == Kind::Conflict => {
            return Err(error!(Conflict, "xdpd is running; run `systemctl stop xdpd` first"));
        }
        opened => opened.and_then(Result::ok),
    };
    DirBuilder::new().recursive(true).mode(0o700).create(dir).context(&doing)?;
    let staging = tempfile::tempdir_in(dir).context(&doing)?;
    let staged = store::path_in(staging.path());
    copy_privately(backup, &staged).context(format_args!("cannot copy {}", backup.display()))?;
    let file = prepare(staging.path(), present.as_ref()).map_err(|cause| {
        let cause = cause.message.replace(&*staged.to_string_lossy(), "it");
        let cause = cause.split(". ").next().unwrap_or_default();
        error!(Invalid, "{} is no backup that this xdpd can restore: {cause}", backup.display())
    })?;

    restore_config(&file, &cli.config)?;
    drop(present);
    replace_databases(dir, &staged).context(&doing)?;
    say(&format!("restored {}; start xdpd to put it in force", backup.display()));
    if let Err(cause) = Source::new(&cli.config, None).load() {
        warn!("until this is mended, xdpd runs the backup's policy: {}", one_line(&cause.message));
    }
    Ok(())
}

fn copy_privately(from: &Path, to: &Path) -> io::Result<()> {
    let mut copy = File::create_new(to)?;
    copy.set_permissions(Permissions::from_mode(0o600))?;
    io::copy(&mut File::open(from)?, &mut copy)?;
    copy.sync_all()
}

/// Checks that the backup opens whole, and returns its config.
fn prepare(staging: &Path, present: Option<&Store>) -> Result<FileLayer> {
    let mut backup = Store::open(staging)?;
    let state = backup.saved().ok_or_else(|| error!(Invalid, "it holds no policy"))?;
    // Only the present database knows which NIC settings xdpd has changed since this boot.
    let epoch = host::epoch()?;
    if let Some(originals) = present.and_then(|store| store.nic_originals(&epoch).ok()) {
        backup.save_nic_originals(&epoch, &originals)?;
    }
    Ok(FileLayer::clone(&state.layers.file))
}

/// Writes the config file to `config`, and the drop-ins that lay below its folder.
fn restore_config(file: &FileLayer, config: &Path) -> Result<()> {
    // An empty text means that the daemon ran without a config file.
    let main_text = if file.text.is_empty() { "version = 1\n" } else { &file.text };
    if !file.text.is_empty() || config.exists() {
        restore_file(config, main_text)?;
    }
    let folders = file.path.parent().zip(config.parent());
    for (path, text) in &file.drop_ins {
        let below = folders.and_then(|(old, new)| Some((new, path.strip_prefix(old).ok()?)));
        match below.filter(|(_, rest)| !rest.components().any(|part| part == Component::ParentDir))
        {
            Some((folder, rest)) => restore_file(&folder.join(rest), text)?,
            None => warn!("{path:?} lies outside the config's folder, and was not restored"),
        }
    }
    Ok(())
}

/// A file with other contents is kept under a hidden name, which no `include` matches.
fn restore_file(path: &Path, text: &str) -> Result<()> {
    let present = fs::read(path).ok();
    if present
        .as_deref()
        .is_some_and(|bytes| xdpd_lists::decode_text(bytes).is_ok_and(|found| found == text))
    {
        return Ok(());
    }
    let path = std::path::absolute(path).context("cannot find the current folder")?;
    let (folder, name) = (path.parent().unwrap_or(&path), path.file_name().unwrap_or_default());
    let kept = folder.join(format!(".{}.{REPLACED}", name.display()));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(text.as_bytes())?;
        // The text may hold tokens. A user who cannot give the file away keeps it private.
        let group = Group::from_name(GROUP)?.map(|group| group.gid.as_raw());
        if group.is_some() && fchown(draft.as_file(), None, group).is_ok() {
            draft.as_file().set_permissions(Permissions::from_mode(0o640))?;
        }
        draft.as_file().sync_all()?;
        if present.is_some() {
            fs::copy(&path, &kept)?;
        }
        draft.persist(&path).map(drop).map_err(|cause| cause.error)
    };
    write().context(format_args!("cannot write {}", path.display()))?;
    let aside = present.map(|_| format!(", and kept the earlier one as {}", kept.display()));
    say(&one_line(&format!("wrote {}{}", path.display(), aside.unwrap_or_default())));
    Ok(())
}

/// Moves the present databases aside, and gives the staged one to the folder's owner.
fn replace_databases(dir: &Path, staged: &Path) -> io::Result<()> {
    let (owner, aside) = (fs::metadata(dir)?, dir.join(REPLACED));
    chown(staged, Some(owner.uid()), Some(owner.gid()))?;
    let names = fs::read_dir(dir)?.map(|file| Ok(file?.file_name()));
    let mut databases: Vec<_> = names.collect::<io::Result<_>>()?;
    databases.retain(|name| {
        ["state.db", "history.db"].iter().any(|start| name.to_string_lossy().starts_with(start))
    });
    if !databases.is_empty() {
        if aside.exists() {
            fs::remove_dir_all(&aside)?;
        }
        fs::create_dir(&aside)?;
        databases.iter().try_for_each(|name| fs::rename(dir.join(name), aside.join(name)))?;
        say(&format!("kept the earlier state in {}", aside.display()));
    }
    fs::rename(staged, store::path_in(dir))?;
    File::open(dir)?.sync_all()
}
