//! Finds the list in a tar archive, such as the one in which MaxMind serves a database.

use std::io::{self, Read};
use std::path::Path;

use crate::Format;
use crate::error::{Error, Result, quote};

/// A tar archive is recognised by its first header, which has this size.
pub(crate) const HEADER_BYTES: u64 = 512;
const MAGIC_OFFSET: usize = 257;
/// The POSIX and GNU signatures. Both end in a zero byte, so no text file has them.
const MAGICS: [&[u8]; 2] = [b"ustar\0", b"ustar  \0"];

/// The name prefixes and the extensions of documents that publishers pack beside a list.
const DOCUMENT_NAMES: [&str; 12] = [
    "authors",
    "changelog",
    "checksum",
    "copying",
    "copyright",
    "eula",
    "licence",
    "license",
    "md5sum",
    "notice",
    "readme",
    "sha256sum",
];
const DOCUMENT_EXTENSIONS: [&str; 8] = ["asc", "html", "md", "md5", "pdf", "sha1", "sha256", "sig"];

pub(crate) fn is_tar(head: &[u8]) -> bool {
    head.get(MAGIC_OFFSET..).is_some_and(|rest| MAGICS.iter().any(|magic| rest.starts_with(magic)))
}

/// Calls `read_list` with the archive's only list. Nothing is written to the disk.
///
/// An archive with several lists is refused. It may have one list for each country, and loading
/// them all would cover the whole Internet.
pub(crate) fn read_only_list(
    input: impl Read,
    format: Format,
    mut read_list: impl FnMut(&mut dyn Read) -> Result,
) -> Result {
    let mut archive = tar::Archive::new(Source { inner: input, failure: None });
    let outcome = read_members(&mut archive, format, &mut read_list);
    let mut rest = archive.into_inner();
    if let Some(failure) = rest.failure {
        return Err(failure);
    }
    outcome?;
    // Read to the end, so that the gzip checksum, which follows the archive, is verified.
    io::copy(&mut rest.inner, &mut io::sink())?;
    Ok(())
}

fn read_members(
    archive: &mut tar::Archive<impl Read>,
    format: Format,
    read_list: &mut impl FnMut(&mut dyn Read) -> Result,
) -> Result {
    // The tar crate's messages are left out, because they quote raw bytes of the archive.
    let damaged = |_| Error::whole("the tar archive is cut off or damaged: download it again");
    let mut found = None;
    for member in archive.entries().map_err(damaged)? {
        let mut member = member.map_err(damaged)?;
        let path = member.path().map_err(damaged)?.into_owned();
        if !member.header().entry_type().is_file() || !may_be_list(&path, format) {
            continue;
        }
        let name = quote(&path.to_string_lossy());
        if let Some((first, _)) = found {
            return Err(Error::whole(format!(
                "the tar archive holds several lists, such as {first} and {name}: \
                 unpack it, and name the files that you want"
            )));
        }
        found = Some((name, read_list(&mut member)));
    }
    let wanted = if format == Format::Mmdb { ".mmdb file" } else { "list" };
    let missing = || Error::whole(format!("the tar archive holds no {wanted}: check the download"));
    let (name, outcome) = found.ok_or_else(missing)?;
    outcome.map_err(|Error { line, cause }| Error {
        line,
        cause: format!("{name} in the tar archive: {cause}"),
    })
}

fn may_be_list(path: &Path, format: Format) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let extension = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, last)| last);
    // On macOS, tar adds a hidden `._NAME` beside each file.
    let is_hidden = name.starts_with('.');
    let is_document = DOCUMENT_NAMES.iter().any(|start| name.starts_with(start))
        || DOCUMENT_EXTENSIONS.contains(&extension);
    !is_hidden && if format == Format::Mmdb { extension == "mmdb" } else { !is_document }
}

/// Remembers the first error of the underlying stream, such as the size limit, so that it is not
/// reported as a damaged archive.
struct Source<R> {
    inner: R,
    failure: Option<Error>,
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect_err(|cause| {
            if cause.kind() != io::ErrorKind::Interrupted {
                self.failure.get_or_insert_with(|| Error::whole(cause.to_string()));
            }
        })
    }
}
