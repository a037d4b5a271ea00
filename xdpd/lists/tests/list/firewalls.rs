use super::*;

const NFT_LISTING: &str = r#"table inet t {
	set a {
		type ipv4_addr
		flags interval,timeout
		timeout 2h
		comment "set 9.9.9.9 {"
		elements = { 10.0.0.0/8 counter packets 0 bytes 0 expires 1h59m59s988ms, 192.0.2.1 timeout 1h expires 59m comment "a, } # b",
			     198.51.100.3-198.51.100.5 counter packets 0 bytes 0 }
	}

	set b {
		type ipv6_addr
		elements = { 2001:db8::/48,
			     2001:db9::1 }
	}

	chain input {
		ip saddr { 203.0.113.1, 203.0.113.2 } accept
	}
}
"#;

#[test]
fn nft_listing() {
    let (loaded, summary) = load(NFT_LISTING, &Options::default()).unwrap();
    assert_eq!(
        loaded,
        "10.0.0.0/8 192.0.2.1 198.51.100.3 198.51.100.4/31 2001:db8::/48 2001:db9::1"
    );
    assert_eq!(
        summary.warnings,
        [
            "line 7 and 1 more: ignored the timeout of an entry",
            "line 13: merged the entries of another set into the first"
        ]
    );
}

#[test]
fn a_cut_off_nft_listing_is_refused() {
    for end in 0..NFT_LISTING.len() - 1 {
        refusal(&NFT_LISTING[..end]);
    }
    assert_eq!(
        refusal("define a = {\n::1,"),
        "line 2: the list is cut off: a \"{\" is never closed"
    );
}

#[test]
fn nft_scripts() {
    for script in [
        "#!/usr/sbin/nft -f\nflush set ip t s\nadd element ip t s { 192.0.2.1, 10.0.0.0/8 }",
        "add table ip t\nadd set ip t s { type ipv4_addr; }\nadd element t s {192.0.2.1,10.0.0.0/8}",
        "define bad={\r\n 192.0.2.1, # one }\r\n 10.0.0.0 - 10.255.255.255,\r\n}\r\n",
        "define one = 192.0.2.1\ndefine all = { $one, 10.0.0.0/8 }",
    ] {
        assert_eq!(entries(script), "192.0.2.1 10.0.0.0/8", "{script}");
    }
    let one_line = format!("add element ip t s {{ {} }}", "192.0.2.1, ".repeat(50_000));
    assert_eq!(load(one_line, &Options::default()).unwrap().1.entries, 50_000);
}

#[test]
fn nft_elements_that_are_not_addresses() {
    assert_eq!(
        only_bad_lines("elements = {\n192.0.2.1 . 80 }"),
        "line 2: \"192.0.2.1 . 80\" is more than an address: concatenations and maps do not load"
    );
    assert_eq!(
        only_bad_lines("elements = { ::1 counter\n::2 }"),
        "line 1: \"::1 counter ::2\" holds two addresses: put a comma between them"
    );
    assert_eq!(
        refusal("delete element t s { ::1 }"),
        "line 1: the block after \"delete element t s\" does not add to a set"
    );
    assert_eq!(refusal("table t {".repeat(99)), "line 1: braces nest deeper than the limit of 64");
}

#[test]
fn ipset_save() {
    let saved = "create a hash:net family inet hashsize 1024 timeout 60 counters comment
add a 10.0.0.0/8 timeout 59 packets 0 bytes 0 comment \"x nomatch y\"
add a 192.0.2.1 timeout 0
create c hash:ip family inet hashsize 1024 maxelem 65536 netmask 24 bucketsize 12
add c 198.51.100.0
";
    let (loaded, summary) = load(saved, &Options::default()).unwrap();
    assert_eq!(loaded, "10.0.0.0/8 192.0.2.1 198.51.100.0/24");
    assert_eq!(
        summary.warnings,
        [
            "line 2: ignored the timeout of an entry",
            "line 5: merged the entries of another set into the first"
        ]
    );
}

#[test]
fn ipset_entries_that_would_block_too_much() {
    assert_eq!(
        only_bad_lines("add a 10.1.0.0/16 timeout 59 nomatch"),
        "line 1: \"10.1.0.0/16\" is a nomatch exception: put it in the set's exclude"
    );
    assert_eq!(
        only_bad_lines("add b 192.0.2.1,tcp:80"),
        "line 1: \"192.0.2.1,tcp:80\" is more than an address: only hash:ip, hash:net and \
         bitmap:ip sets load"
    );
}
