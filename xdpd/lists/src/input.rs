//! From the bytes of a download to the bytes of its text: gzip, the size limit and the encoding.

use std::io::{self, Cursor, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use crate::encoding::{decode_stream, unmarked};
use crate::error::Error;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UNREADABLE: [(&[u8], &str); 7] = [
    (GZIP_MAGIC, "compressed twice: unpack it first"),
    (b"PK\x03\x04", "a zip archive or a workbook: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"BZh", "compressed with bzip2: unpack it first, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz: unpack it first, or use gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first, or use gzip"),
    (b"7z\xbc\xaf", "a 7z archive: unpack it first"),
];

type Stream<'a> = Box<dyn Read + 'a>;

/// The text, in UTF-8 if it was in UTF-16.
pub(crate) fn open<'a>(input: impl Read + 'a, limit: u64) -> Result<Stream<'a>, Error> {
    let mut stream = unpacked(input, limit)?;
    let head = take_head(&mut stream)?;
    let encoding = unmarked(&head).map_err(Error::whole)?;
    Ok(Box::new(decode_stream(Cursor::new(head).chain(stream), encoding)))
}

pub(crate) fn unpacked<'a>(input: impl Read + 'a, limit: u64) -> Result<Stream<'a>, Error> {
    let mut stream: Stream = Box::new(Limited { inner: input, left: limit });
    let mut head = take_head(&mut stream)?;
    if head.starts_with(GZIP_MAGIC) {
        let gzip = Gzip(MultiGzDecoder::new(Cursor::new(head).chain(stream)));
        stream = Box::new(Limited { inner: gzip, left: limit });
        head = take_head(&mut stream)?;
    }
    if let Some((_, what)) = UNREADABLE.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(Error::whole(format!("the list is {what}")));
    }
    Ok(Box::new(Cursor::new(head).chain(stream)))
}

fn take_head(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    stream.take(8).read_to_end(&mut head)?;
    Ok(head)
}

/// Unlike [`io::Take`], fails at the limit instead of passing for the end of the list.
struct Limited<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let too_large = || io::Error::other("the list is larger than the limit of 1 GiB");
        self.left = self.left.checked_sub(count as u64).ok_or_else(too_large)?;
        Ok(count)
    }
}

/// Words the decoder's errors for an operator.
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

    #[test]
    fn the_limit_holds_before_and_after_decompression() {
        let plain = [b'\n'; 1000];
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(&plain).unwrap();
        for bytes in [&plain[..], &encoder.finish().unwrap()] {
            let size = |limit| io::copy(&mut open(bytes, limit).unwrap(), &mut io::sink());
            assert_eq!(size(1000).unwrap(), 1000);
            let error = size(999).unwrap_err();
            assert_eq!(error.to_string(), "the list is larger than the limit of 1 GiB");
        }
    }
}
