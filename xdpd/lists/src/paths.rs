//! The files that a path with wildcards stands for.

use std::io;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

pub fn is_glob(path: &Path) -> bool {
    path.to_string_lossy().contains(['*', '?', '['])
}

/// In name order, and without hidden files. A part of the path that exists as written is no pattern.
pub fn expand(path: &Path) -> io::Result<Vec<PathBuf>> {
    let folder = path.ancestors().find(|it| !is_glob(it) || it.exists()).unwrap_or(path);
    if folder == path {
        return Ok(vec![path.into()]);
    }
    // A folder that is missing or closed to us must not pass for an empty one.
    Path::new(".").join(folder).read_dir()?;
    let rest = path.strip_prefix(folder).map_err(io::Error::other)?;
    let pattern = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(rest);
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let found = glob::glob_with(&pattern.to_string_lossy(), options).map_err(io::Error::other)?;
    let files = found.filter(|it| !it.as_ref().is_ok_and(|path| path.is_dir()));
    files.map(|it| it.map_err(io::Error::other)).collect()
}
