//! Lists and databases in tar archives.

use super::transport::gzip;
use super::*;

const DATABASE: &[u8] = include_bytes!("faults/empty-records.mmdb");
const LIST: &[u8] = b"192.0.2.1\n2001:db8::/32\n";

/// Packs the files into a folder, between the documents that MaxMind ships.
fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut folder = tar::Header::new_ustar();
    folder.set_entry_type(tar::EntryType::Directory);
    folder.set_size(0);
    archive.append_data(&mut folder, "Example_20300131/", &[][..]).unwrap();
    let copyright = [("COPYRIGHT.txt", &b"Database and contents (c) 2030\n"[..])];
    let license = [("LICENSE.txt", &b"Ask 198.51.100.7 for the terms.\n"[..])];
    for (name, contents) in [&copyright[..], files, &license].concat() {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, format!("Example_20300131/{name}"), contents).unwrap();
    }
    archive.into_inner().unwrap()
}

#[test]
fn a_database_loads_from_the_archive_that_maxmind_serves() {
    let archive = tar(&[("._A.mmdb", b"\0\x05"), ("A.mmdb", DATABASE), ("fields.csv", b"a,b\n")]);
    for bytes in [gzip(&gzip(&archive)), gzip(&archive), archive] {
        assert_eq!(with("format=mmdb", &bytes), "192.0.2.0/24");
    }
    refused_with("countries=NZ", gzip(&tar(&[("A.mmdb", DATABASE)])), "--format mmdb");
}

#[test]
fn a_list_loads_from_an_archive_and_its_documents_do_not() {
    let long_name = "a".repeat(200);
    for list in [("drop.txt", LIST), ("drop.txt.gz", &gzip(LIST)), (&long_name, LIST)] {
        let archive = gzip(&tar(&[("README", b"Hello\n"), list, ("drop.txt.sha256", b"00\n")]));
        assert_eq!(entries(&archive), "192.0.2.1 2001:db8::/32");
        assert_eq!(with("format=words", &archive), "192.0.2.1 2001:db8::/32");
    }
    let message = bad_line(tar(&[("drop.txt", b"::1\n192.0.2\n")]));
    assert!(message.starts_with("line 2: \"Example_20300131/drop.txt\" in the"), "{message}");
}

#[test]
fn an_archive_without_exactly_one_list_is_refused() {
    let zones = tar(&[("au.zone", LIST), ("nz.zone", LIST)]);
    refused_with("", &zones, "au.zone\" and \"Example_20300131/nz.zone\": unpack it");
    refused_with("format=mmdb", &zones, "holds no .mmdb file");
    assert!(load(tar(&[]), &lenient()).unwrap_err().contains("holds no list"));
}

#[test]
fn an_archive_that_is_cut_off_or_damaged_is_refused() {
    let archive = tar(&[("drop.txt", LIST)]);
    let list_start = archive.windows(LIST.len()).position(|bytes| bytes == LIST).unwrap();
    for kept in [10, 12] {
        let message = refusal(&archive[..list_start + kept]);
        assert_eq!(message, "the tar archive is cut off or damaged: download it again");
    }
    let mut packed = gzip(&archive);
    for end in 2..packed.len() {
        assert_eq!(refusal(&packed[..end]), "the gzip data is cut off: download it again");
    }
    let checksum = packed.len() - 6;
    packed[checksum] ^= 1;
    assert!(refusal(packed).starts_with("the gzip data is damaged"));
}
