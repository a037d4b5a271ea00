//! Files that Excel and Notepad save as "ANSI", which is Windows-1252 in much of the world.

use super::*;

fn ansi(text: &str) -> Vec<u8> {
    encoding_rs::WINDOWS_1252.encode(text).0.into_owned()
}

#[test]
fn accents_in_comments_and_other_columns_are_harmless() {
    for (flags, list) in [
        ("", "# café\n192.0.2.1 ; ÿ\n\x1a"),
        ("", "Adresse;Société\r\n192.0.2.1;Évry;1\u{a0}234 €\r\n"),
        ("", "192.0.2.1 – scanner à Zürich"),
        ("", "192.0.2.1 Évry"),
        ("", "192.0.2.1\t£5\t–\t10"),
        ("", "192.0.2.1,\"vu à 198.51.100.1\",http://198.51.100.1/café"),
        ("", "Société:192.0.2.1-192.0.2.1"),
        ("", "add a 192.0.2.1 comment \"café\""),
        ("", "define a = { 192.0.2.1 comment \"café\" } # é"),
        ("format=words", "Échec de connexion à 192.0.2.1 refusé"),
        ("format=rir", "# café\narin|US|ipv4|192.0.2.1|1|20110811|assigned"),
        ("column=ip", "Société;ip\nCafé;192.0.2.1\n"),
        ("column=2 countries=CI", "Côte d'Ivoire,192.0.2.1,CI\nPerú,::1,PE\nNone,::2,–\n"),
    ] {
        let (loaded, summary) = load(ansi(list), &options(flags)).expect(list);
        assert_eq!((&*loaded, summary.warnings), ("192.0.2.1", vec![]), "{list}");
    }
}

/// Checks that `list` loads as UTF-8, and that as Windows-1252 its error names the fix.
#[track_caller]
fn needs_utf8(flags: &str, list: &str) {
    load(list, &options(flags)).expect(list);
    let message = load(ansi(list), &options(flags)).expect_err(list);
    assert!(message.contains("save the file as UTF-8"), "{flags} {list}: {message}");
}

#[test]
fn a_space_dash_or_quote_in_an_entry_is_refused_with_the_fix() {
    for entry in [
        "192.0.2.1\u{a0}",
        "\u{a0}2001:db8::1",
        "“192.0.2.1”",
        "192.0.2.1–192.0.2.9",
        "192.0.2.1 –192.0.2.9",
        "192.0.2.1 – 192.0.2.9",
        "::2 \u{a0}– ::3",
        "192.0.2.1 -\u{a0}192.0.2.9",
    ] {
        for flags in ["", "format=words", "column=1"] {
            needs_utf8(flags, &format!("{entry}\n"));
        }
        needs_utf8("column=2", &format!("a,::1\nb,{entry}\n"));
    }
    for (flags, list) in [
        ("", "192.0.2.0 \u{a0}/24"),
        ("", "192.0.2.0 /\u{a0}24"),
        ("", "192.0.2.0 netmask\u{a0}255.255.255.0"),
        ("", "Acme Inc:192.0.2.1 – 192.0.2.9"),
        ("", "::1\n\u{a0}\n"),
        ("", "192.0.2.0 / 24\u{a0}"),
        ("format=words", "::1\n\u{a0}; ::2"),
        ("column=2", "a,::1\n\u{a0}# b,::2"),
        ("", "add a 192.0.2.1\u{a0}"),
        ("", "create a hash:ip netmask\u{a0}24\nadd a 192.0.2.0"),
        ("", "define a = { 192.0.2.1–192.0.2.9 }"),
        ("", "[{\"ip\": \"::1\", \"note\": \"café\"}]"),
        ("format=ranges", "192.0.2.1,\u{a0}192.0.2.9"),
        ("format=ranges column=2", "a,192.0.2.1,\u{a0}192.0.2.9"),
    ] {
        needs_utf8(flags, list);
    }
    let (loaded, summary) = load(ansi("::1\n::2 – ::3\n"), &skipping()).unwrap();
    assert_eq!(loaded, "::1");
    assert!(summary.warnings[0].ends_with("save the file as UTF-8"), "{summary:?}");
}

#[test]
fn a_selector_never_silently_misses_a_cell() {
    needs_utf8("column=Réseau", "Nom;Réseau\na;192.0.2.1\n");
    needs_utf8("countries=NZ", "::1,NZ\n::2,NZ\u{a0}\n");
    needs_utf8("countries=US", "::1,US\u{a0},CA\n");
    needs_utf8("asns=7", "net,asn\n::1,7\n::2,\u{a0}7\n");
    needs_utf8("format=rir countries=US", "arin|US\u{a0}|ipv4|192.0.2.1|1|20110811|assigned");
}
