//! Finds the config file, and reads it and its lists.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xdpd_policy::error::{Result, bail, error, one_line};
use xdpd_policy::{Comparison, FileLayer, Layers};

use super::budget::Budget;
use super::files::{Disk, Files};
use super::lists::read_set;
use super::locate::{self, locate};
use super::schema::{Document, MAX_BYTES, VERSION};
use super::split::{Split, split};
use super::{convert, include};

pub const DEFAULT_PATH: &str = "/etc/xdpd/xdpd.toml";

#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    /// The folder that relative paths in the config start from.
    pub base_dir: PathBuf,
}

/// A loaded config: the file layer, with an empty runtime layer.
#[derive(Clone, Debug)]
pub struct Config {
    pub layers: Layers,
    pub warnings: Vec<String>,
}

impl Source {
    pub fn new(path: &Path, base_dir: Option<&Path>) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or(path.into());
        let path = absolute(path);
        let base_dir = base_dir.or(path.parent()).map(absolute).unwrap_or_default();
        Self { path, base_dir }
    }

    /// Reads and checks the file and its lists.
    pub fn load(&self) -> Result<Config> {
        self.load_from(&self.read()?, &Disk)
    }

    pub fn load_from(&self, bytes: &[u8], files: &dyn Files) -> Result<Config> {
        let mut config = self.parse(decode(&self.path, bytes, MAX_BYTES)?, files)?;
        let file = config.layers.file.clone();
        let mut entries = 0;
        for (name, set) in &mut config.layers.sets {
            if let Some(settings) = &set.config {
                set.file = read_set(name, settings, entries, files, &mut config.warnings).map_err(
                    |cause| if cause.place.is_empty() { cause } else { locate(&file, cause) },
                )?;
                entries += set.file.len();
            }
        }
        let rules = Comparison::of(&file.policy);
        config.warnings.extend(rules.all_hidden().chain(rules.all_open_limits()));
        config.warnings.extend(rules.all_stranded_cookies());
        Ok(config)
    }

    fn read(&self) -> Result<Vec<u8>> {
        let (mut bytes, max_bytes) = (Vec::new(), MAX_BYTES as u64 + 1);
        match File::open(&self.path).and_then(|file| file.take(max_bytes).read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && self.path == *DEFAULT_PATH => {
                Ok(format!("version = {VERSION}\n").into())
            }
            Err(cause) => bail!(Invalid, "cannot read {}: {cause}", self.path.display()),
            Ok(_) => Ok(bytes),
        }
    }

    /// Checks the text and its drop-ins. The sets come back without entries.
    pub fn parse(&self, text: Arc<str>, files: &dyn Files) -> Result<Config> {
        let (mut file, mut warnings) = (self.file_layer(text), Vec::new());
        let mut budget = Budget::default();
        let mut admit = |path: &Path, text: &str| {
            let shown = one_line(&path.display().to_string());
            budget.admit(text).map_err(|cause| cause.prefixed(shown))
        };
        admit(&self.path, &file.text)?;
        let main = parse_part((&self.path, &file.text), &self.base_dir, true, &mut warnings)?;
        let in_main = |cause| locate::of_place(&self.path, &file.text, cause);
        let paths = include::paths(&main.include, files, &mut file.missing).map_err(in_main)?;
        let missing = file.missing.iter().map(|pattern| one_line(&pattern.display().to_string()));
        warnings.extend(
            missing.map(|pattern| format!("include: the folder of {pattern} does not exist")),
        );
        let (mut documents, mut room) = (vec![main], MAX_BYTES.saturating_sub(file.text.len()));
        // A pattern may match the config file itself.
        for path in paths.into_iter().filter(|path| *path != self.path) {
            let mut bytes = Vec::new();
            let read = files
                .open(&path)
                .and_then(|input| input.take(room as u64 + 1).read_to_end(&mut bytes));
            read.map_err(|cause| in_main(include::unreadable(&path, &cause)))?;
            let (text, folder) = (decode(&path, &bytes, room)?, path.parent().unwrap_or(&path));
            room -= bytes.len();
            admit(&path, &text)?;
            documents.push(parse_part((&path, &text), folder, false, &mut warnings)?);
            file.drop_ins.push((path, text));
        }
        let document = include::merge(documents, &file)?;
        let checked = convert::check_bouncers(&document);
        let layers = convert::layers(document, file);
        // The file must be valid without the runtime layer, or `reset` and `--check` could fail.
        checked.and(layers.resolve()).map_err(|cause| locate::of_parts(&layers.file, cause))?;
        Ok(Config { layers, warnings })
    }

    /// Parses a stored config without validation, so that it stays readable as checks get stricter.
    pub fn parse_unchecked(&self, text: Arc<str>) -> Result<Layers> {
        let mut document = toml::from_str(&text)
            .map_err(|syntax| locate::of_syntax(&self.path, &text, None, &syntax))?;
        convert::anchor(&mut document, &self.base_dir);
        Ok(convert::layers(document, self.file_layer(text)))
    }

    fn file_layer(&self, text: Arc<str>) -> FileLayer {
        let Self { path, base_dir } = self.clone();
        FileLayer { path, base_dir, text, ..FileLayer::default() }
    }
}

/// Decodes one file. `room` is how much of the config's size limit the earlier files have left.
fn decode(path: &Path, bytes: &[u8], room: usize) -> Result<Arc<str>> {
    let shown = one_line(&path.display().to_string());
    if bytes.len() > room {
        let with = if room < MAX_BYTES { ", with the files before it," } else { "" };
        bail!(
            Exhausted,
            "{shown}{with} is over the limit of 16 MiB; move the addresses to list files and name \
             those in `files` under [sets.NAME]"
        );
    }
    xdpd_lists::decode_text(bytes).map(Into::into).map_err(|why| error!(Invalid, "{shown}: {why}"))
}

/// Parses one file, and runs the checks that do not need the other files.
fn parse_part(
    (path, text): (&Path, &str),
    folder: &Path,
    is_main: bool,
    warnings: &mut Vec<String>,
) -> Result<Document> {
    let here = |cause| locate::of_place(path, text, cause);
    let Split { outline, pieces } = split(text);
    let mut document: Document = toml::from_str(&outline).map_err(|syntax| {
        // For a file of another version, report the version instead of an unknown key.
        let version = outline.lines().find_map(|line| {
            toml::from_str::<Document>(line.strip_prefix("version").and(Some(line))?).ok()
        });
        match version.map(|document| check_version(&document)) {
            Some(Err(cause)) => here(cause),
            _ => locate::of_syntax(path, text, None, &syntax),
        }
    })?;
    drop(outline);
    for piece in pieces {
        let more: Document = toml::from_str(&piece.document())
            .map_err(|syntax| locate::of_syntax(path, text, Some(&piece), &syntax))?;
        for (name, set) in more.sets {
            document.sets.entry(name).or_default().entries.extend(set.entries);
        }
    }
    if is_main || document.version.is_some() {
        check_version(&document).map_err(here)?;
    }
    if !is_main && !document.include.is_empty() {
        let cause = error!(Invalid, "a drop-in cannot include others; name them in the main file");
        return Err(here(cause.at(&["include"])));
    }
    warnings.extend(convert::check(&document).map_err(here)?);
    convert::anchor(&mut document, folder);
    Ok(document)
}

fn check_version(document: &Document) -> Result<()> {
    match document.version {
        Some(VERSION) => Ok(()),
        // This also keeps a file that was emptied by accident from detaching everything.
        None => bail!(Invalid, "the version is missing; start the file with `version = {VERSION}`"),
        Some(other) => {
            Err(error!(Invalid, "this xdpd reads version {VERSION}, not {other}").at(&["version"]))
        }
    }
}
