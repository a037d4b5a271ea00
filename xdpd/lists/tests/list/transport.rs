//! Compression, encodings and line endings.

use std::io::{self, Read, Write};

use xdpd_lists::decode_text;

use super::*;

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_saved_form_gives_the_same_entries() {
    for list in ["# é\n192.0.2.1\n::1", "[\"192.0.2.1\",\n\"::1\"]", "define a={192.0.2.1,\n::1}"]
    {
        let marked = format!("\u{feff}{list}");
        for bytes in [
            list.replace('\n', "\r\n").into_bytes(),
            list.replace('\n', "\r").into_bytes(),
            utf16(list, u16::to_le_bytes),
            utf16(&marked, u16::to_le_bytes),
            utf16(&marked, u16::to_be_bytes),
            marked.into_bytes(),
        ] {
            assert_eq!(entries(&bytes), "192.0.2.1 ::1");
            assert_eq!(entries(gzip(&bytes)), "192.0.2.1 ::1");
        }
    }
}

#[test]
fn gzip_members_join_and_damage_is_refused() {
    let whole = gzip(b"192.0.2.1\n");
    assert_eq!(entries([whole.clone(), gzip(b"::1")].concat()), "192.0.2.1 ::1");
    for end in 2..whole.len() {
        assert_eq!(refusal(&whole[..end]), "the gzip data is cut off: download it again");
    }
    let mut damaged = whole.clone();
    damaged[whole.len() - 6] ^= 1;
    assert!(refusal(damaged).starts_with("the gzip data is damaged"));
}

#[test]
fn a_gzip_file_may_be_gzipped_once_more_by_its_server() {
    let file = gzip(b"192.0.2.1\n");
    assert_eq!(entries(gzip(&file)), "192.0.2.1");
    let cut_off = gzip(&file[..file.len() - 1]);
    assert_eq!(refusal(cut_off), "the gzip data is cut off: download it again");
    let three_layers = gzip(&gzip(&file));
    assert_eq!(refusal(three_layers), "the list is compressed more than twice: unpack it first");
}

#[test]
fn line_numbers_survive_short_reads_and_refills() {
    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            (&mut self.0).take(7).read(buffer)
        }
    }
    let list = "192.0.2.1\r\n\n::1 # \u{1f600}\r\n".repeat(20_000) + "oops";
    for bytes in [utf16(&list, u16::to_be_bytes), list.into_bytes()] {
        let error = xdpd_lists::read(Trickle(&bytes), &Options::default(), &mut Vec::new());
        assert_eq!(error.unwrap_err().line, Some(60_001));
    }
}

#[test]
fn an_endless_line_is_refused() {
    for byte in [0, b' ', b'#', b'1'] {
        let error = xdpd_lists::read(io::repeat(byte), &lenient(), &mut Vec::new()).unwrap_err();
        assert_eq!(error.to_string(), "line 1: the line is longer than the limit of 64 KiB");
    }
}

#[test]
fn utf16_appended_to_utf8_is_refused() {
    assert_eq!(
        refusal([b"192.0.2.1\n".to_vec(), utf16("::1\n", u16::to_le_bytes)].concat()),
        "line 2: the list holds binary data, or text in two encodings: save it as UTF-8; \
         for a MaxMind database, use --format mmdb (format = \"mmdb\" in the config)"
    );
}

#[test]
fn small_files_decode_strictly() {
    let marked = "\u{feff}a = \"\u{1f600}\"\n";
    for bytes in [marked.into(), utf16(marked, u16::to_le_bytes), utf16(marked, u16::to_be_bytes)] {
        assert_eq!(decode_text(&bytes).unwrap(), marked[3..]);
    }
    assert_eq!(
        decode_text(b"a\n# caf\xe9\n").unwrap_err(),
        "line 2: the text is not valid UTF-8: save the file as UTF-8"
    );
    assert_eq!(
        decode_text(b"\xff\xfe\n\0\0\xd8").unwrap_err(),
        "line 2: the text is not valid UTF-16LE: save the file as UTF-8"
    );
}
