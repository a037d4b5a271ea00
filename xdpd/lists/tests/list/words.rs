use super::*;

const TOR: &str = "ExitNode 0011BD2485AD45D984EC4159C88FC066E5E3300E\nPublished 2030-01-01 09:10:11\n\
    LastStatus 2030-01-01 10:00:00\nExitAddress 192.0.2.7 2030-01-01 10:15:16\n";

#[test]
fn other_programs_lists_need_the_format_and_are_told_so() {
    for (list, expected) in [
        (include_str!("faults/with-ports.txt"), "192.0.2.7 192.0.2.8"),
        (include_str!("faults/router-script.rsc"), "192.0.2.7 198.51.100.0/24"),
        ("/ip firewall address-list\nadd list=bad address=192.0.2.0/24\n", "192.0.2.0/24"),
        ("add address=192.0.2.0-192.0.2.3 comment=\"seen 2030.01.02\" list=x\n", "192.0.2.0/30"),
        ("[2001:db8::7]:443\n", "2001:db8::7"),
        (TOR, "192.0.2.7"),
        ("deny 192.0.2.7;\ndeny 2001:db8::/32; # was ::1\nallow all;\n", "192.0.2.7 2001:db8::/32"),
        (
            "sshd:192.0.2.7\nALL: 10.0.0.0/255.0.0.0, [2001:db8::]/32\n",
            "192.0.2.7 10.0.0.0/8 2001:db8::/32",
        ),
        ("ALL: 192.0.2.7 : deny\nsshd:2001:db8::1\n", "192.0.2.7 2001:db8::1"),
        ("socks5://192.0.2.7:1080/24\n", "192.0.2.7"),
    ] {
        assert_eq!(with("format=words", list), expected);
        refused_with("", list, "--format words (format = \"words\" in the config)");
    }
}

#[test]
fn a_word_is_taken_whole_or_not_at_all() {
    let line = "12:30:01 v1.2.3 aa:bb:cc:dd:ee:ff 192.0.2.9.example.net std::vec :: from 192.0.2.7. **::1**";
    assert_eq!(with("format=words", line), "192.0.2.7 ::1");
    assert_eq!(
        with("format=words", "route 10.0.0.0 255.0.0.0 192.0.2.0 - 192.0.2.3"),
        "10.0.0.0/8 192.0.2.0/30"
    );
    for (word, cause) in [
        ("192.0.2.300", "is not an address"),
        ("192.0.2.0/33", "has a bad prefix length"),
        ("192.0.2.", "has a wildcard"),
        ("192.0.*.*", "has a wildcard"),
    ] {
        refused_with(
            "format=words",
            format!("ALL: ::1\nALL: {word}\n"),
            &format!("line 2: {word:?} {cause}"),
        );
    }
}

#[test]
fn neither_an_error_page_nor_an_exception_passes_for_a_ban() {
    refused_with(
        "format=words",
        "<html>\n<p>Your address: 192.0.2.7</p>",
        "line 1: this is an HTML",
    );
    refused_with("format=words", "Too many requests\n", "text, but no addresses");
    let warnings = warnings_with("format=words", "deny ::1;\nallow ::2;\nALL: ::3 EXCEPT ::4");
    assert!(warnings[0].starts_with("line 2 and 1 more: loaded an address from a line that says"));
}
