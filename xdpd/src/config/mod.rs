//! Reads the config file and its lists into the file's layer, and writes a policy back as one.

mod export;
mod lists;
mod locate;
mod schema;

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xdpd_abi::tables::MAX_RULES;
use xdpd_lists::Format;

pub use export::export;
pub use lists::{open_file, read_set, with_inline};

use crate::error::{Error, Result, bail, error, one_line};
use crate::policy::criteria::aggregated;
use crate::policy::{Comparison, FileLayer, Layers, Policy, SetConfig};
use schema::{Document, InlineEntry, ListFormat, SetSection, VERSION};

pub const DEFAULT_PATH: &str = "/etc/xdpd/xdpd.toml";
const MAX_BYTES: usize = 16 << 20;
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
        let rules = Comparison::of(&file.policy.rules);
        config.warnings.extend(rules.all_hidden().chain(rules.all_open_limits(&file.policy)));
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
        self.convert(document, &text).map_err(|cause| locate::of_place(&self.path, &text, cause))
    }

    fn convert(&self, document: Document, text: &Arc<str>) -> Result<Config> {
        check_version(&document)?;
        let Document { interfaces, sets, pools, forwards, rules, mut api, .. } = document;
        rules.iter().try_for_each(|rule| rule.validate())?;
        let mut warnings: Vec<_> = rules.iter().flat_map(|rule| rule.host_bit_warnings()).collect();
        if let Some(api) = &mut api {
            api.validate()?;
            for path in [&mut api.cert, &mut api.key, &mut api.client_ca] {
                *path = self.base_dir.join(&path);
            }
        }
        let mut layers = Layers::default();
        for (name, section) in sets {
            let blocks =
                section.entries.iter().map(|entry| &entry.0.prefix).chain(&section.exclude);
            warnings.extend(
                blocks.filter(|block| block.0.cleared_host_bits()).map(|block| {
                    format!("set {name}: host bits were cleared, which gives {block}")
                }),
            );
            let config = self
                .set_config(section)
                .map_err(|cause| cause.prefixed(format!("set {name}")).at(&["sets", &name]))?;
            layers.sets.entry(name).or_default().config = Some(Arc::new(config));
        }
        layers.file = Arc::new(FileLayer {
            path: self.path.clone(),
            base_dir: self.base_dir.clone(),
            text: text.clone(),
            policy: Policy { interfaces, pools, forwards, rules, ..Policy::default() },
            api,
        });
        // The file stands alone, so that `reset` and `--check` can never find it wanting.
        layers.resolve()?;
        Ok(Config { layers, warnings })
    }

    fn set_config(&self, section: SetSection) -> Result<SetConfig> {
        for (key, value, most) in
            [("min_prefix4", section.min_prefix4, 32), ("min_prefix6", section.min_prefix6, 128)]
        {
            if value > most {
                return Err(error!(Invalid, "{key} is at most {most}").at(&[key]));
            }
        }
        let inline = section.entries.iter().flat_map(|InlineEntry(entry)| {
            entry.prefix.0.prefixes().map(|prefix| (prefix, entry.expires_at))
        });
        let config = SetConfig {
            files: section.files.iter().map(|path| self.base_dir.join(path)).collect(),
            inline: inline.take(xdpd_lists::MAX_ENTRIES + 1).collect(),
            exclude: aggregated(section.exclude.iter().flat_map(|it| it.0.prefixes()).collect()),
            min_prefix4: section.min_prefix4,
            min_prefix6: section.min_prefix6,
            options: xdpd_lists::Options {
                format: match section.format {
                    ListFormat::Auto => Format::Auto,
                    ListFormat::Ranges => Format::Ranges,
                },
                skip_invalid: section.skip_invalid,
                allow_empty: section.allow_empty,
                json_field: section.json_field,
            },
        };
        for &(prefix, _) in &config.inline {
            config.check_width(prefix).map_err(|cause| cause.at(&["entries"]))?;
        }
        Ok(config)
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

/// Adds the file's name, and the line if the error is about something in it.
pub fn locate(file: &FileLayer, error: Error) -> Error {
    Error { kind: error.kind, ..locate::of_place(&file.path, &file.text, error) }
}
