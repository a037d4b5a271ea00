//! Turns a download into text: unpacks gzip and tar, limits the size, and decodes UTF-16.

mod archive;
pub(crate) mod encoding;
pub(crate) mod scanner;

use std::cell::Cell;
use std::io::{self, Cursor, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use crate::Format;
use crate::error::{Error, Result};
use encoding::{decode_stream, utf16_without_bom};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// One layer for a `.gz` file, and one for the `Content-Encoding: gzip` that a server may add.
const MAX_GZIP_LAYERS: usize = 2;
/// Gzip data hardly shrinks when it is compressed again, so an inner layer is limited to this
/// multiple of the download's size, plus an allowance. Otherwise a small download could hold a
/// gigabyte of empty gzip members, which take minutes to read and never reach the size limit.
const MAX_INNER_GZIP_RATIO: u64 = 100;
const INNER_GZIP_ALLOWANCE: u64 = 4 << 20;
const TOO_LARGE: &str = "the list is larger than the limit of 1 GiB";
const TOO_EXPANSIVE: &str = "the list is gzip inside gzip, and expands too much: unpack it first";
const UNREADABLE: [(&[u8], &str); 7] = [
    (GZIP_MAGIC, "compressed more than twice: unpack it first"),
    (b"PK\x03\x04", "a zip archive or a workbook: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"BZh", "compressed with bzip2: unpack it first, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz: unpack it first, or use gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first, or use gzip"),
    (b"7z\xbc\xaf", "a 7z archive: unpack it first"),
];

type Stream<'a> = Box<dyn Read + 'a>;

/// Unpacks any gzip and tar, and calls `read_list` with the list inside. `limit` is the maximum
/// size in bytes of the input and of each unpacked layer.
pub(crate) fn unpack(
    input: impl Read,
    format: Format,
    limit: u64,
    mut read_list: impl FnMut(Stream) -> Result,
) -> Result {
    let downloaded = Cell::new(0);
    let input = limited(input, TOO_LARGE, |total| {
        downloaded.set(total);
        total <= limit
    });
    let (head, stream) = decompress(input, limit, &downloaded)?;
    if !archive::is_tar(&head) {
        return read_list(stream);
    }
    archive::read_only_list(stream, format, |member| {
        read_list(decompress(Box::new(member), limit, &downloaded)?.1)
    })
}

/// Returns a stream that converts UTF-16 to UTF-8, and passes other text through.
pub(crate) fn decode<'a>(list: impl Read + 'a) -> Result<Stream<'a>> {
    let (head, stream) = peek(Box::new(list))?;
    let encoding = utf16_without_bom(&head).map_err(Error::whole)?;
    Ok(Box::new(decode_stream(stream, encoding)))
}

/// Unpacks gzip, recognised by content because file names and HTTP headers are often wrong.
fn decompress<'a>(
    input: Stream<'a>,
    limit: u64,
    downloaded: &'a Cell<u64>,
) -> Result<(Vec<u8>, Stream<'a>)> {
    let (mut head, mut stream) = peek(input)?;
    for _ in 0..MAX_GZIP_LAYERS {
        if head.starts_with(GZIP_MAGIC) {
            let max_bytes = || INNER_GZIP_ALLOWANCE + MAX_INNER_GZIP_RATIO * downloaded.get();
            let compressed = limited(stream, TOO_EXPANSIVE, move |total| total <= max_bytes());
            let gzip = Gzip(MultiGzDecoder::new(compressed));
            (head, stream) = peek(limited(gzip, TOO_LARGE, move |total| total <= limit))?;
        }
    }
    match UNREADABLE.iter().find(|(magic, _)| head.starts_with(magic)) {
        Some((_, what)) if !archive::is_tar(&head) => {
            Err(Error::whole(format!("the list is {what}")))
        }
        _ => Ok((head, stream)),
    }
}

/// Returns the first bytes, and a stream that still starts with them.
fn peek(mut stream: Stream<'_>) -> io::Result<(Vec<u8>, Stream<'_>)> {
    let mut head = Vec::new();
    stream.by_ref().take(archive::HEADER_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

/// Fails with `cause` once `allows` refuses the total of bytes read. [`io::Take`] would end quietly
/// at the limit, and a truncated list would look complete.
fn limited<'a>(
    inner: impl Read + 'a,
    cause: &'static str,
    allows: impl Fn(u64) -> bool + 'a,
) -> Stream<'a> {
    Box::new(Limited { inner, total: 0, cause, allows })
}

struct Limited<R, F> {
    inner: R,
    total: u64,
    cause: &'static str,
    allows: F,
}

impl<R: Read, F: Fn(u64) -> bool> Read for Limited<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.total += count as u64;
        if (self.allows)(self.total) { Ok(count) } else { Err(io::Error::other(self.cause)) }
    }
}

/// Rewords the gzip decoder's errors for an operator.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                io::Error::other("the gzip data is cut off: download it again")
            }
            ErrorKind::InvalidInput | ErrorKind::InvalidData => {
                io::Error::other(format!("the gzip data is damaged ({error}): download it again"))
            }
            _ => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn unpacked_size(bytes: &[u8], limit: u64) -> Result<u64, String> {
        let mut size = 0;
        let outcome = unpack(bytes, Format::Auto, limit, |mut list| {
            size = io::copy(&mut list, &mut io::sink())?;
            Ok(())
        });
        outcome.map(|()| size).map_err(|error| error.to_string())
    }

    #[test]
    fn the_limit_holds_at_every_layer() {
        let too_large = Err("the list is larger than the limit of 1 GiB".into());
        let plain = vec![b'\n'; 10_000];
        for bytes in [plain.clone(), gzip(&plain), gzip(&gzip(&plain))] {
            assert_eq!(unpacked_size(&bytes, 10_000), Ok(10_000));
            assert_eq!(unpacked_size(&bytes, 9_999), too_large);
        }
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(10_000);
        archive.append_data(&mut header, "list.txt", &plain[..]).unwrap();
        let archive = gzip(&archive.into_inner().unwrap());
        assert_eq!(unpacked_size(&archive, 20_000), Ok(10_000));
        assert_eq!(unpacked_size(&archive, 9_999), too_large);
    }

    #[test]
    fn a_small_download_of_countless_empty_members_is_refused_early() {
        let megabyte_of_members = gzip(&gzip(b"").repeat(50_000));
        let error = unpacked_size(&megabyte_of_members.repeat(1000), 1 << 30).unwrap_err();
        assert!(error.contains("expands too much"), "{error}");
    }
}
