//! `xdpd --restore`: puts back the state and the config that `xdpctl backup` has saved.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Component, Path, PathBuf};

use nix::unistd::Group;
use tempfile::NamedTempFile;
use tracing::warn;
use xdpd_policy::FileLayer;
use xdpd_policy::error::{Context, Kind, Result, error, one_line};

use crate::cli::Cli;
use crate::config::Source;
use crate::logging::say;
use crate::store::{self, Store};

/// The name of the folder for replaced databases, and the suffix of a replaced config file.
const REPLACED: &str = "before-restore";
/// The service's group, which has to read the config.
const GROUP: &str = "xdpd";

pub fn restore(cli: &Cli, backup: &Path) -> Result<()> {
    let dir = &cli.state_dir;
    let doing = format!("cannot restore into {}", dir.display());
    // Holding the store open keeps a daemon from starting. A damaged store is simply replaced.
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
    set_later_drop_ins_aside(&file, &cli.config)?;
    drop(present);
    replace_databases(dir, &staged).context(&doing)?;
    say(&format!("restored {}; start xdpd to put it in force", backup.display()));
    Ok(())
}

/// Renames away the drop-ins that the backup lacks, since they would change the restored policy.
fn set_later_drop_ins_aside(backup: &FileLayer, config: &Path) -> Result<()> {
    let present = match Source::new(config, None).load() {
        Ok(loaded) => loaded.layers.file,
        Err(cause) => {
            let cause = one_line(&cause.message);
            warn!("until this is mended, xdpd runs the backup's policy: {cause}");
            return Ok(());
        }
    };
    let restored: Vec<_> =
        backup.drop_ins.iter().filter_map(|(path, _)| relative(backup, path)).collect();
    for (path, _) in &present.drop_ins {
        if relative(&present, path).is_some_and(|path| !restored.contains(&path)) {
            let kept = hidden_name(path);
            fs::rename(path, &kept).context(format_args!("cannot rename {}", path.display()))?;
            let (path, kept) = (path.display(), kept.display());
            say(&format!("the backup has no {path}, so it is now {kept}"));
        }
    }
    Ok(())
}

/// Returns a drop-in's path relative to the config's folder, or `None` if it lies outside.
fn relative<'a>(config: &FileLayer, drop_in: &'a Path) -> Option<&'a Path> {
    let rest = drop_in.strip_prefix(config.path.parent()?).ok()?;
    Some(rest).filter(|rest| !rest.components().any(|part| part == Component::ParentDir))
}

/// Returns an unused name next to a config file. No `include` pattern matches that name.
fn hidden_name(file: &Path) -> PathBuf {
    let name = file.file_name().unwrap_or_default();
    free_name(&file.with_file_name(format!(".{}.{REPLACED}", name.display())))
}

/// Returns `wanted`, with a number added if an earlier restore has taken the name.
fn free_name(wanted: &Path) -> PathBuf {
    let (mut name, mut number) = (wanted.to_owned(), 1);
    while name.symlink_metadata().is_ok() {
        number += 1;
        name = wanted.with_added_extension(number.to_string());
    }
    name
}

fn copy_privately(from: &Path, to: &Path) -> io::Result<()> {
    let mut copy = File::create_new(to)?;
    copy.set_permissions(Permissions::from_mode(0o600))?;
    io::copy(&mut File::open(from)?, &mut copy)?;
    copy.sync_all()
}

/// Checks that the backup is intact, and returns its config. `present` is the current database.
fn prepare(staging: &Path, present: Option<&Store>) -> Result<FileLayer> {
    let mut backup = Store::open(staging)?;
    let state = backup.saved().ok_or_else(|| error!(Invalid, "it holds no policy"))?;
    // Copy the original NIC settings: only the current database knows what changed in this boot.
    let epoch = xdpd_host::epoch()?;
    if let Some(originals) = present.and_then(|store| store.nic_originals(&epoch).ok()) {
        backup.save_nic_originals(&epoch, &originals)?;
    }
    Ok(FileLayer::clone(&state.layers.file))
}

/// Writes the config file to `config`, and restores the drop-ins that were under its folder.
fn restore_config(file: &FileLayer, config: &Path) -> Result<()> {
    // An empty text means that the daemon ran without a config file.
    let main_text = if file.text.is_empty() { "version = 1\n" } else { &file.text };
    if !file.text.is_empty() || config.exists() {
        restore_file(config, main_text)?;
    }
    for (path, text) in &file.drop_ins {
        match config.parent().zip(relative(file, path)) {
            Some((folder, rest)) => restore_file(&folder.join(rest), text)?,
            None => warn!("{path:?} lies outside the config's folder, and was not restored"),
        }
    }
    Ok(())
}

/// Writes `text` to `path`. An existing file with other contents is kept under a hidden name.
fn restore_file(path: &Path, text: &str) -> Result<()> {
    let present = fs::read(path).ok();
    let is_same = |bytes: &[u8]| xdpd_lists::decode_text(bytes).is_ok_and(|found| found == text);
    if present.as_deref().is_some_and(is_same) {
        return Ok(());
    }
    // A symbolic link stays, and the file that it leads to is replaced.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path));
    let path = path.context("cannot find the current folder")?;
    let (folder, kept) = (path.parent().unwrap_or(&path), hidden_name(&path));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(text.as_bytes())?;
        // The text may hold tokens, so the file stays private unless its group can be set.
        let group = Group::from_name(GROUP).ok().flatten().map(|group| group.gid.as_raw());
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
    say(&format!("wrote {}{}", path.display(), aside.unwrap_or_default()));
    Ok(())
}

/// Moves the current databases aside, and installs the staged one, owned by the folder's owner.
fn replace_databases(dir: &Path, staged: &Path) -> io::Result<()> {
    let (owner, aside) = (fs::metadata(dir)?, free_name(&dir.join(REPLACED)));
    chown(staged, Some(owner.uid()), Some(owner.gid()))?;
    let names = fs::read_dir(dir)?.map(|file| Ok(file?.file_name()));
    let mut databases: Vec<_> = names.collect::<io::Result<_>>()?;
    databases.retain(|name| {
        ["state.db", "history.db"].iter().any(|start| name.to_string_lossy().starts_with(start))
    });
    if !databases.is_empty() {
        fs::create_dir(&aside)?;
        databases.iter().try_for_each(|name| fs::rename(dir.join(name), aside.join(name)))?;
        say(&format!("kept the earlier state in {}", aside.display()));
    }
    fs::rename(staged, store::path_in(dir))?;
    File::open(dir)?.sync_all()
}
