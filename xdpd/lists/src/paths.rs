//! Expands paths with wildcards.

use std::io;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

pub fn is_glob(path: &Path) -> bool {
    path.to_string_lossy().contains(['*', '?', '['])
}

/// Returns the matching files by name, except hidden ones. An existing path is taken literally.
pub fn expand(path: &Path) -> io::Result<Vec<PathBuf>> {
    let folder =
        path.ancestors().find(|ancestor| !is_glob(ancestor) || ancestor.exists()).unwrap_or(path);
    if folder == path {
        return Ok(vec![path.into()]);
    }
    // A missing or unreadable folder must be an error, not an empty result.
    Path::new(".").join(folder).read_dir()?;
    let rest = path.strip_prefix(folder).map_err(io::Error::other)?;
    let pattern = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(rest);
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let found = glob::glob_with(&pattern.to_string_lossy(), options).map_err(io::Error::other)?;
    let files = found.filter(|entry| !entry.as_ref().is_ok_and(|path| path.is_dir()));
    files.map(|entry| entry.map_err(io::Error::other)).collect()
}
