//! Lists that look valid but are not, and the advice in their error messages.

use super::*;

#[test]
fn a_hosts_file_is_a_list_of_names_whatever_the_options() {
    let with_preamble =
        "127.0.0.1 localhost\n127.0.0.1 localhost.localdomain\n127.0.0.1\tads.example\n";
    for (list, line) in [(include_str!("faults/hosts-format.txt"), 2), (with_preamble, 3)] {
        for options in [Options::default(), lenient()] {
            let message = load(list, &options).unwrap_err();
            assert!(message.starts_with(&format!("line {line}: ")), "{message}");
            assert!(message.ends_with("this is a list of names, and xdpd takes addresses"));
        }
    }
    for list in [
        "0.0.0.0 adserver",
        "127.0.0.1 localhost ads.example\nff02::1 ip6-allnodes",
        "0.0.0.1 a.example",
    ] {
        assert!(refusal(list).contains("list of names"), "{list}");
    }
    assert_eq!(entries("127.0.0.1 # see.example\n::1  runtime  -"), "127.0.0.1 ::1");
    assert_eq!(entries("192.0.2.1 host.example\n127.0.0.1 spoof.example"), "192.0.2.1 127.0.0.1");
}

#[test]
fn a_mangled_address_in_json_is_a_bad_entry() {
    let joined = include_str!("faults/joined.json");
    assert_eq!(
        bad_line(joined),
        bad_line("192.0.2.1\n192.0.2.3203.0.113.9").replace("line 2", "line 1")
    );
    assert_eq!(load(joined, &skipping()).unwrap().0, "192.0.2.1 192.0.2.5");
    for typo in ["192.0.2.3203.0.113.9", "l92.0.2.1", "192.0.2.3 192.0.2.4", "2001:db8:1", "g::1"] {
        for list in [
            format!(r#"["{typo}", "::1"]"#),
            format!(r#"[{{"ip":"::1","v":"1.2.3"}}, {{"ip":"{typo}","v":"1.2.4"}}]"#),
            format!(r#"[{{"ip":"{typo}","v":"1.2.3"}}, {{"v":"1.2.4","ip":"::1"}}]"#),
            format!(r#"{{"::1": 1, "{typo}": 2}}"#),
        ] {
            assert!(bad_line(&list).contains(typo), "{list}");
        }
    }
    let (loaded, summary) =
        load(r#"["::1", "evil.example", "2030-01-31 12:00:00"]"#, &lenient()).unwrap();
    let warning = "line 1 and 1 more: left out a value that is no address, though it resembles or stands among them";
    assert_eq!((&*loaded, summary.warnings), ("::1", vec![warning.into()]));
}

#[test]
fn other_text_in_json_is_left_out_with_a_warning() {
    for list in [
        r#"["::1", "http://198.51.100.1/x"]"#,
        r#"["::1", "ec2.198.51.100.1.example.com"]"#,
        r#"{"v4": ["192.0.2.3203.0.113.9"], "v6": ["::1"], "version": "1.2.3"}"#,
    ] {
        let (loaded, summary) = load(list, &Options::default()).unwrap();
        assert_eq!(loaded, "::1");
        assert!(summary.warnings[0].starts_with("line 1: left out a value"), "{summary:?}");
    }
}

#[test]
fn a_level_that_means_allowed_warns() {
    let (loaded, summary) = load(include_str!("faults/levels.dat"), &Options::default()).unwrap();
    assert_eq!(loaded, "192.0.2.0/25 192.0.2.128/25");
    let [warning] = &summary.warnings[..] else { panic!("{summary:?}") };
    assert!(warning.starts_with("line 2: ") && warning.contains("\"allowed\""), "{warning}");
}

#[test]
fn a_prefix_length_that_was_cut_off_is_refused() {
    for end in ["192.0.1.0/2", "2001:db8::/4", "2001:db8::1/12"] {
        let message = load(format!("198.51.100.0/24\n{end}"), &lenient()).unwrap_err();
        assert!(message.starts_with("line 2: the list ends in the middle of a line"), "{message}");
    }
    assert_eq!(entries("::1\n224.0.0.0/3"), "::1 224.0.0.0/3");
}

#[test]
fn no_advice_leads_to_emptying_a_set_with_a_list_that_had_content() {
    let many = "192.0.2.1:80\n".repeat(5000);
    for list in [
        "192.0.2.1:80\n192.0.2.2:80\n",
        &many,
        "Too many requests\n",
        "<html>502</html>",
        r#"{"error": "rate limit"}"#,
        r#"{"code": 429}"#,
        r#"{"errors": [], "data": null}"#,
        r#"{"ads.example": {}}"#,
        r#"["192.0.2.256"]"#,
        "create s hash:ip,port\nadd s 192.0.2.1,80\n",
    ] {
        for options in [Options::default(), skipping()] {
            let message = load(list, &options).unwrap_err();
            assert!(!message.contains("skip") || options.skip_invalid, "{message}");
            assert!(!message.contains("allow"), "{message}");
        }
    }
}

#[test]
fn a_single_mapped_address_is_ipv4() {
    for list in ["::ffff:192.0.2.7", "::FFFF:c000:207/128\n", r#"["::ffff:192.0.2.7"]"#] {
        let (loaded, summary) = load(list, &Options::default()).unwrap();
        assert_eq!((&*loaded, summary.warnings.len()), ("192.0.2.7", 0), "{list}");
    }
    assert_eq!("::ffff:192.0.2.7".parse::<xdpd_lists::Block>().unwrap().to_string(), "192.0.2.7");
    assert_eq!(entries("::ffff:192.0.2.1-::ffff:192.0.2.3"), "192.0.2.1 192.0.2.2/31");
    assert_eq!(entries("::ffff:0.0.0.0-::ffff:255.255.255.255"), "::ffff:0.0.0.0/96");
}

#[test]
fn a_listing_keeps_its_expiries() {
    let time = "2030-01-31T12:00:00.500Z";
    let json = format!(
        r#"{{"expires_at":"{time}","entries":[{{"prefix":"::1","layer":"file","expires_at":null}},
            {{"expires_at":"{time}","prefix":"::2"}}, {{"prefix":"::3"}}]}}"#
    );
    let text =
        format!("PREFIX  LAYER  EXPIRES\n::1  file  -\n::2  runtime  {time}\n::3  runtime  -\n");
    let by_field = Options { json_field: Some("prefix".into()), ..Options::default() };
    for (list, options) in [(&json, &Options::default()), (&json, &by_field), (&text, &skipping())]
    {
        let (lasting, summary) = load(list, options).unwrap();
        let [(prefix, expiry)] = summary.expiring[..] else { panic!("{summary:?}") };
        assert_eq!((&*lasting, &*prefix.to_string()), ("::1 ::3", "::2"));
        assert_eq!(expiry, humantime::parse_rfc3339(time).unwrap());
    }
    let (lasting, summary) = load(r#"{"ip":"::1","expires_at":"soon"}"#, &skipping()).unwrap();
    assert_eq!(
        (&*lasting, &*summary.warnings[0]),
        ("::1", "line 1: ignored the timeout of an entry")
    );
}
