use maxminddb_writer::Database;
use maxminddb_writer::metadata::IpVersion;
use maxminddb_writer::paths::IpAddrWithMask;
use serde_json::{Value, json};

use super::*;

const STATISTICS: &str = "# Terms\n2.3|apnic|20300101|6|19830613|20300101|+1000\n\
    apnic|*|ipv4|*|3|summary\n\
    apnic|NZ|ipv4|192.0.2.0|96|20110811|assigned|A1\n\
    apnic|AU|ipv4|198.51.100.0|256|20110811|allocated|B2\n\
    apnic||ipv4|203.0.113.0|256||available|\n\
    apnic|NZ|ipv6|2001:db8::|32|20110811|allocated|C3\n\
    apnic|NZ|asn|64496|2|20110811|allocated|A1\n\
    apnic|AU|asn|64498|1|20110811|allocated|B2\n";

#[test]
fn a_registrys_statistics_give_countries_and_the_networks_of_an_organisation() {
    refused_with("", STATISTICS, "line 2: this is a registry's statistics: use --format rir");
    refused_with("countries=NZ", STATISTICS, "--format rir");
    let (loaded, summary) = load(STATISTICS, &options("format=rir countries=NZ")).unwrap();
    assert_eq!((&*loaded, summary.warnings), ("192.0.2.0/26 192.0.2.64/27 2001:db8::/32", vec![]));
    assert_eq!(with("format=rir asns=64497", STATISTICS), "192.0.2.0/26 192.0.2.64/27");
    assert_eq!(with("format=rir", STATISTICS).split(' ').count(), 4);
    let plain = "arin|US|ipv4|192.0.2.0|256|20110811|assigned\n";
    refused_with("format=rir asns=1", plain, "only the extended statistics");
    refused_with("format=rir", plain.replace("192.0.2.0", "255.255.255.1"), "is not a record");
    refused_with("format=rir", &STATISTICS[..STATISTICS.len() - 25], "line 9: ");
    let cut = &STATISTICS[..STATISTICS.find("apnic|AU").unwrap()];
    assert!(warnings_with("format=rir", cut)[0].contains("may be cut off"));
}

fn database(records: &[(&str, Value)]) -> Vec<u8> {
    let mut database = Database::default();
    database.metadata.ip_version = IpVersion::V6;
    database.metadata.binary_format_major_version = 2;
    database.metadata.database_type = "Test".into();
    for (network, record) in records {
        let data = database.insert_value(record).unwrap();
        database.insert_node(network.parse::<IpAddrWithMask>().unwrap(), data);
    }
    database.write_to(Vec::new()).unwrap()
}

#[test]
fn a_database_gives_countries_and_systems_in_each_makers_layout() {
    let bytes = database(&[
        (
            "::192.0.2.0/120",
            json!({"country": {"iso_code": "NZ"}, "registered_country": {"iso_code": "AU"}}),
        ),
        ("::198.51.100.0/120", json!({"country_code": "NZ", "autonomous_system_number": 64496})),
        ("::203.0.113.0/120", json!({"registered_country": {"iso_code": "AU"}})),
        ("2001:db8::/32", json!({"country": "NZ", "asn": "AS64497"})),
    ]);
    assert_eq!(
        with("format=mmdb countries=NZ", &bytes),
        "192.0.2.0/24 198.51.100.0/24 2001:db8::/32"
    );
    assert_eq!(with("format=mmdb countries=AU", &bytes), "203.0.113.0/24");
    assert_eq!(with("format=mmdb asns=64496,64497", &bytes), "198.51.100.0/24 2001:db8::/32");
    refused_with("", &bytes, "--format mmdb");
    refused_with("countries=NZ", &bytes, "--format mmdb");
    refused_with("format=mmdb", &bytes, "--countries or --asns");
    refused_with("format=mmdb countries=NZ", &bytes[..bytes.len() / 2], "download it again");

    let threats = database(&[("::192.0.2.7/128", json!({"score": "high"}))]);
    assert_eq!(with("format=mmdb", &threats), "192.0.2.7");
    refused_with("format=mmdb countries=NZ", &threats, "\"Test\" names no countries");
}

#[test]
fn networks_with_an_empty_record_are_not_listed() {
    assert_eq!(with("format=mmdb", include_bytes!("faults/empty-records.mmdb")), "192.0.2.0/24");
    let flagged = database(&[
        ("::192.0.2.0/120", json!({"is_vpn": false, "is_tor": true})),
        ("::198.51.100.0/121", json!({"is_vpn": false, "is_tor": false})),
        ("::198.51.100.128/121", json!(false)),
        ("::203.0.113.0/120", json!([])),
        ("2001:db8::/48", json!({})),
        ("2001:db8:1::/48", json!({"is_vpn": false, "source": "honeypot"})),
        ("2001:db8:2::/48", json!(["scanner"])),
    ]);
    assert_eq!(with("format=mmdb", flagged), "192.0.2.0/24 2001:db8:1::/48 2001:db8:2::/48");
    refused_with("format=mmdb", database(&[("2001:db8::/32", json!({}))]), "--allow-empty");
}
