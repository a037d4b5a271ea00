//! Finds the config file, and reads it and its lists.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xdpd_abi::tables::MAX_RULES;
use xdpd_policy::error::{Result, bail, error, one_line};
use xdpd_policy::{Comparison, Layers};

use super::convert;
use super::lists::{self, open_file, read_set};
use super::locate::{self, locate};
use super::schema::{Document, MAX_BYTES, VERSION};

pub const DEFAULT_PATH: &str = "/etc/xdpd/xdpd.toml";
/// More than an export of 16 MiB can have, with a table for each expiring entry.
const MAX_TABLES: usize = 300_000;

/// Where the config is.
#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    /// Where relative paths in it start.
    pub base_dir: PathBuf,
}

/// The file's layer, with an empty runtime layer.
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
        self.load_from(&self.read()?, &open_file)
    }

    pub fn load_from(&self, bytes: &[u8], open: lists::Opener<'_>) -> Result<Config> {
        let shown = one_line(&self.path.display().to_string());
        if bytes.len() > MAX_BYTES {
            bail!(Exhausted, "{shown} is over the limit of 16 MiB; move entries to list files");
        }
        let text =
            xdpd_lists::decode_text(bytes).map_err(|why| error!(Invalid, "{shown}: {why}"))?;
        let mut config = self.parse(text.into())?;
        let file = config.layers.file.clone();
        let mut entries = 0;
        for (name, set) in &mut config.layers.sets {
            if let Some(settings) = &set.config {
                set.file = read_set(name, settings, entries, open, &mut config.warnings).map_err(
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
        let (mut bytes, most) = (Vec::new(), MAX_BYTES as u64 + 1);
        match File::open(&self.path).and_then(|file| file.take(most).read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && self.path == *DEFAULT_PATH => {
                Ok(format!("version = {VERSION}\n").into())
            }
            Err(cause) => bail!(Invalid, "cannot read {}: {cause}", self.path.display()),
            Ok(_) => Ok(bytes),
        }
    }

    /// Checks the text alone. The sets come back without entries.
    pub fn parse(&self, text: Arc<str>) -> Result<Config> {
        check_bulk(&text).map_err(|cause| cause.prefixed(self.path.display()))?;
        let document: Document = toml::from_str(&text).map_err(|syntax| {
            // A file of another version is better told so than told of an unknown key.
            let version = text.lines().find_map(|line| {
                toml::from_str::<Document>(line.strip_prefix("version").and(Some(line))?).ok()
            });
            match version.map(|document| check_version(&document)) {
                Some(Err(cause)) => locate::of_place(&self.path, &text, cause),
                _ => locate::of_syntax(&self.path, &text, &syntax),
            }
        })?;
        self.check(document, &text).map_err(|cause| locate::of_place(&self.path, &text, cause))
    }

    /// For a text that was accepted once, and must stay readable however strict the checks become.
    pub fn parse_unchecked(&self, text: Arc<str>) -> Result<Layers> {
        let document =
            toml::from_str(&text).map_err(|it| locate::of_syntax(&self.path, &text, &it))?;
        Ok(convert::layers(document, &self.path, &self.base_dir, text))
    }

    fn check(&self, document: Document, text: &Arc<str>) -> Result<Config> {
        check_version(&document)?;
        let warnings = convert::check(&document)?;
        let layers = convert::layers(document, &self.path, &self.base_dir, text.clone());
        // The file stands alone, so that `reset` and `--check` can never find it wanting.
        layers.resolve()?;
        Ok(Config { layers, warnings })
    }
}

/// The TOML reader takes over a kilobyte for each table, so too many are refused before it runs.
fn check_bulk(text: &str) -> Result<()> {
    let lines = || text.lines().map(str::trim_start).filter(|line| !line.starts_with('#'));
    let rules = lines().filter(|line| line.starts_with("[[rules]]")).count();
    if rules > MAX_RULES {
        bail!(Exhausted, "that makes {rules} rules, and the limit is {MAX_RULES}; remove some");
    }
    let tables: usize =
        lines().map(|line| usize::from(line.starts_with('[')) + line.matches('{').count()).sum();
    if tables > MAX_TABLES {
        bail!(Exhausted, "it has {tables} tables, and the limit is {MAX_TABLES}; remove some");
    }
    Ok(())
}

fn check_version(document: &Document) -> Result<()> {
    match document.version {
        Some(VERSION) => Ok(()),
        // Also what keeps a file that was emptied by accident from detaching everything.
        None => bail!(Invalid, "the version is missing; start the file with `version = {VERSION}`"),
        Some(other) => {
            Err(error!(Invalid, "this xdpd reads version {VERSION}, not {other}").at(&["version"]))
        }
    }
}
