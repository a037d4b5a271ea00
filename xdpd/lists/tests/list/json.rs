use super::*;

const HINT: &str = "--json-field NAME (json_field = \"NAME\" in the config)";

fn field(name: &str) -> Options {
    Options { json_field: Some(name.into()), ..lenient() }
}

#[test]
fn every_address_is_taken() {
    for json in [
        r#"["192.0.2.1", "2001:db8::\/32"]"#,
        r#"{"v":"1.2.3","at":"12:30:45","ipv4":["192.0.2.1"],"ipv6":["2001:db8::/32"]}"#,
        r#"{"data":[{"ip":"192.0.2.1","n":-1.5,"ok":true},{"net":{"cidr":"2001:db8::/32"}}]}"#,
        "{\"ip\":\"192.0.2.1\"}\r\n\r\n{\"ip\":\"2001:db8::/32\"}\n{\"type\":\"metadata\"}",
        r#"{"192.0.2.1":{"mac":"00:00:5e:00:53:01"},"2001:db8::/32":null}"#,
    ] {
        assert_eq!(entries(json), "192.0.2.1 2001:db8::/32", "{json}");
    }
}

#[test]
fn two_in_one_object_need_a_field() {
    let flat = "# feed\n{\"src\":\"::1\",\n\"dst\":\"::2\"}";
    let nested = r#"[{"src":{"ip":"::1"},"dst":{"ip":"::2"}}]"#;
    let cause = "one object holds addresses in both \"src\" and \"dst\": pick one with";
    assert_eq!(refusal(flat), format!("line 3: {cause} {HINT}"));
    assert_eq!(refusal(nested), format!("line 1: {cause} {HINT}"));
    assert_eq!(load(flat, &field("dst")).unwrap().0, "::2");
    assert_eq!(load(nested, &field("src.ip")).unwrap().0, "::1");
    assert_eq!(load(nested, &field("ip")).unwrap().0, "::1 ::2");
    assert_eq!(
        load(flat, &field("st")).unwrap_err(),
        format!("no addresses are under \"st\", but other fields hold some: check {HINT}")
    );
}

#[test]
fn mistyped_addresses_are_bad_entries() {
    for typo in ["192.0.2.256", "192.0.2", "192.0.2.x"] {
        let cause = format!("line 2: \"{typo}\" {NOT_IPV4}");
        assert_eq!(bad_line(format!("[\"::1\",\n\"{typo}\"]")), cause);
        assert_eq!(bad_line(format!("[\n\"{typo}\",\n\"::1\"]")), cause);
    }
    let (loaded, summary) = load(r#"{"ip":["::1",7,"none",null,""]}"#, &field("ip")).unwrap();
    assert_eq!((loaded.as_str(), summary.skipped), ("::1", 2));
}

#[test]
fn a_prefix_in_two_fields_is_not_read_as_a_host() {
    assert!(refusal(r#"[{"addr":"10.0.0.0","len":8}]"#).contains("length in another field"));
    assert_eq!(
        refusal(r#"{"nftables": []}"#),
        "line 1: nftables JSON splits its prefixes: list the set without -j"
    );
}

#[test]
fn damage_and_limits() {
    let json = r#"{"ips": ["192.0.2.1", "192.0.2.22"], "n": 2}"#;
    for end in 1..json.len() {
        assert_eq!(refusal(&json[..end]), "line 1: the JSON is cut off: download it again");
    }
    assert_eq!(
        refusal("\n[\"::1\"\n \"::2\"]"),
        "line 3: the JSON is not valid at column 2: expected `,` or `]`"
    );
    assert_eq!(refusal("[".repeat(9999)), "line 1: the JSON nests deeper than the limit of 64");
    assert_eq!(
        refusal(format!("[\"{}", "a".repeat(2 << 20))),
        "line 1: a JSON value is longer than the limit of 1 MiB"
    );
}
