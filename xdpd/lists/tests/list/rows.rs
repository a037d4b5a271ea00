use xdpd_lists::Format;

use super::*;

#[test]
fn comments_and_columns() {
    for row in [
        "192.0.2.0/24",
        "  192.0.2.0/24  # 198.51.100.1",
        "192.0.2.0/24 ; REF1",
        "192.0.2.0/24;REF1",
        "192.0.2.0/24// note",
        "192.0.2.0/24\t10",
        "192.0.2.0/24\t-\t10",
        "192.0.2.0/24\t/login.php",
        "192.0.2.0/24,US,,",
        "192.0.2.0,192.0.2.255,24.0",
        ",192.0.2.0/24",
        "192.0.2.0/24 - scanner",
        "\"192.0.2.0/24\",\"seen by 198.51.100.1, \"\"twice\"\" #2\"",
        "192.0.2.0 / 24",
        "192.000.002.000/024",
        "192.0.2.0/255.255.255.0",
        "192.0.2.0 255.255.255.0",
        "192.0.2.0 netmask 255.255.255.0",
        "\u{feff}\u{a0}192.0.2.0/24\u{200b}",
        "192.0.2.0-192.0.2.255",
        "192.0.2.0 -192.0.2.255",
        "192.0.2.0\t-\t192.0.2.255",
        "192.0.2.0 \u{2013} 192.0.2.255",
        "Acme, Inc. #2 ; a:b:192.0.2.0-192.0.2.255",
        "192.0.2.7 scanner:192.0.2.0-192.0.2.255",
        "192.000.002.000 - 192.000.002.255 , 000 , 198.51.100.1",
        "192.0.2.0\t192.0.2.255\t24\t812\tEXAMPLE\tUS",
    ] {
        assert_eq!(entries(row), "192.0.2.0/24", "{row}");
        assert_eq!(entries(format!("::1\n{row}\n;;\n,,\n")), "::1 192.0.2.0/24", "{row}");
    }
}

#[test]
fn order_and_duplicates_are_kept() {
    assert_eq!(
        entries("2001:DB8::/32,US,,\n010.0.0.010\n10.0.0.10\n192.0.2.1-192.0.2.4"),
        "2001:db8::/32 10.0.0.10 10.0.0.10 192.0.2.1 192.0.2.2/31 192.0.2.4"
    );
}

#[test]
fn titles_come_only_before_the_entries() {
    let top = "sep=;\n[Feed]\n2026 export, 01.02.2026 12:30:00\n\n\"IPv4\";\"count\"\n";
    assert_eq!(entries(format!("{top}192.0.2.1;3")), "192.0.2.1");
    assert!(bad_line("192.0.2.1\nip,count\n").starts_with("line 2: \"ip\" is not an address"));
}

#[test]
fn a_title_does_not_hide_the_kind_of_list() {
    for list in ["[\n\"::1\", \"::2\"]", "define a = { ::1,\n::2 }", "add a ::1\nadd a ::2"] {
        assert_eq!(entries(format!("Our bans\n{list}")), "::1 ::2");
        assert_eq!(
            refusal(format!("{}{list}", "Header: value\n".repeat(9))),
            "line 10: JSON, nftables or ipset text starts here: remove the lines above"
        );
    }
    assert_eq!(entries("```text\n::1\n```\n"), "::1");
}

#[test]
fn a_mistyped_first_address_is_not_a_title() {
    for row in [
        "192.0.2",
        "192.0.2.256",
        "192.0.2.1.5",
        "l92.0.2.1",
        "192.0.2.x,US",
        "192,0,2,1",
        "3221225985",
        "192.0.2.1:80",
        "192.0.2.0/33",
        "192.0.2.1 - 50",
        "192.0.2.1 -",
        "192.0.2.1,192.0.2.256",
        "2001:db8:1",
        "2001;db8::1",
        "g001:db8::1",
        "evil.example.com",
        "US,192.0.2.1",
        "Name:192.0.2.1-192.0.2.999",
        "192.0.2.1,\"open",
    ] {
        let list = format!("{row}\n198.51.100.1\n");
        assert!(bad_line(&list).starts_with("line 1: "), "{row}");
        let (loaded, summary) = load(list, &skipping()).unwrap();
        assert_eq!((loaded.as_str(), summary.skipped), ("198.51.100.1", 1), "{row}");
    }
}

#[test]
fn two_address_columns_need_the_format() {
    let ranges = Options { format: Format::Ranges, ..Options::default() };
    for separator in [",", ";", " ; ", "\t", " ", "|"] {
        let row = format!("192.0.2.0{separator}192.0.2.5{separator}24");
        assert_eq!(
            refusal(&row),
            "line 1: \"192.0.2.0\" and \"192.0.2.5\" may be a range or two entries: if the first \
             two columns are a range, use --format ranges (format = \"ranges\" in the config); \
             to take only one of them, use --column N (column = N in the config)"
        );
        assert_eq!(load(row, &ranges).unwrap().0, "192.0.2.0/30 192.0.2.4/31");
    }
    for row in ["::1,US,::2", "::1 to ::2", "::/64, ::1", "224.0.0.0,255.255.255.255"] {
        assert!(refusal(row).contains("--format ranges"), "{row}");
    }
    let lone = load("192.0.2.1\n", &ranges).unwrap_err();
    assert!(lone.starts_with("line 1: \"192.0.2.1\" has no last address in its second column"));
}

#[test]
fn warnings_are_counted() {
    let list = "192.0.2.7/24\n::2-::1\n10.1.0.0/8\nx\n::ffff:0:0/96\n";
    let reversed = "line 2: \"::2-::1\" is a reversed range: put the lower address first";
    assert_eq!(bad_line(list), reversed);
    let (loaded, summary) = load(list, &skipping()).unwrap();
    assert_eq!(loaded, "192.0.2.0/24 10.0.0.0/8 ::ffff:0.0.0.0/96");
    assert_eq!(summary.skipped, 2);
    assert_eq!(
        summary.warnings,
        [
            &format!("skipped 2 bad entries, the first on {reversed}"),
            "line 1 and 1 more: cleared the host bits of a prefix",
            "line 5: an IPv4-mapped prefix (::ffff:a.b.c.d/n) stays IPv6, and so matches no IPv4 packet",
        ]
    );
}

#[test]
fn quoted_input_is_short_and_harmless() {
    let nines = "9".repeat(74);
    assert_eq!(
        only_bad_lines(format!("1.\x1b[2J{nines}{nines}")),
        format!("line 1: \"1.\\u{{1b}}[2J{nines}\"... {NOT_IPV4}")
    );
}

#[test]
fn empty_lists_need_permission() {
    for list in ["", "\n\n", "# none today\n", "[]", "table ip t {\n}\n"] {
        assert_eq!(
            refusal(list),
            "the list holds no addresses; --allow-empty (allow_empty = true in the config) \
             accepts an empty list"
        );
        assert_eq!(load(list, &lenient()).unwrap().0, "");
    }
}

#[test]
fn a_web_page_never_gives_entries() {
    for page in ["\n<p>You are\n192.0.2.1\n</p>", "HTTP/2 403\n<HTML>\n192.0.2.1\n"] {
        assert_eq!(
            refusal(page),
            "line 2: this is an HTML or XML page, not a list: check the download"
        );
        assert_eq!(load(page, &lenient()).unwrap().0, "");
    }
    assert_eq!(
        load("192.0.2.1\n<html>\n", &lenient()).unwrap_err(),
        "line 2: from here on this is an HTML or XML page, not a list: download it again"
    );
}
