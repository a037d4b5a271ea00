use xdpd_lists::{Block, Format};

use super::*;

#[test]
fn values_display_canonically() {
    for (typed, shown, cleared) in [
        (" 192.000.002.010 ", "192.0.2.10", false),
        ("192.0.2.7/24", "192.0.2.0/24", true),
        ("192.0.2.0/255.255.254.0", "192.0.2.0/23", false),
        ("192.0.2.7 255.255.255.0", "192.0.2.0/24", true),
        ("0.0.0.0-255.255.255.255", "0.0.0.0/0", false),
        ("192.0.2.1 \u{2013} 192.0.2.6", "192.0.2.1-192.0.2.6", false),
        ("2001:DB8::1/0", "::/0", true),
    ] {
        let block: Block = typed.parse().unwrap();
        assert_eq!((block.to_string().as_str(), block.cleared_host_bits()), (shown, cleared));
    }
    assert_eq!(joined("::1-::4".parse::<Block>().unwrap().prefixes()), "::1 ::2/127 ::4");
}

#[test]
fn errors_name_the_cause() {
    for (typed, cause) in [
        ("0177.0.0.1", NOT_IPV4),
        ("192.0.2.0/+8", "has a bad prefix length: IPv4 takes 0 to 32"),
        ("::/129", "has a bad prefix length: IPv6 takes 0 to 128"),
        ("192.0.2.0/0.0.0.255", "has a bad netmask: write ones then zeros, like 255.255.255.0"),
        ("192.0.2.1-9", "is not a range: write two whole addresses, like 192.0.2.1-192.0.2.9"),
        ("192.0.2.1-::1", "mixes IPv4 and IPv6: give both ends in one family"),
        ("[::1]:80", "has a port: give the address alone"),
        ("fe80::1%eth0", "has a zone: leave out the % and what follows"),
        ("192.0.2.*", "has a wildcard: write a prefix, like 192.0.2.0/24"),
    ] {
        assert_eq!(typed.parse::<Block>().unwrap_err(), format!("\"{typed}\" {cause}"));
    }
}

#[test]
fn formats_round_trip() {
    for format in [Format::Auto, Format::Ranges] {
        assert_eq!(format.to_string().parse(), Ok(format));
    }
    let error = "csv".parse::<Format>().unwrap_err();
    assert_eq!(error, "\"csv\" is not a list format; use auto, ranges, words, rir, mmdb");
}
