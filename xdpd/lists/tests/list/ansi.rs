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
        ("", "192.0.2.1\t–"),
        ("", "192.0.2.1;–"),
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

#[test]
fn a_no_break_space_reads_as_it_does_in_utf8() {
    for (flags, list, expected) in [
        ("", "192.0.2.1~\r\n~2001:db8::1\r\n~\r\n", "192.0.2.1 2001:db8::1"),
        ("", "::1~~# café\n~# ::2", "::1"),
        ("", "Adresse;Société\r\n~192.0.2.1~;Évry\r\n\"::1~\";x", "192.0.2.1 ::1"),
        ("", "192.0.2.0~/~24~", "192.0.2.0/24"),
        ("", "192.0.2.0~-~192.0.2.3", "192.0.2.0/30"),
        ("", "192.0.2.0 netmask~255.255.255.0", "192.0.2.0/24"),
        ("", "create a hash:ip netmask~24\nadd a 192.0.2.0~", "192.0.2.0/24"),
        ("format=words", "from~::1~\n~; ::2", "::1"),
        ("format=words", "bloqué~192.0.2.1", "192.0.2.1"),
        ("column=IP", "nom IP pays\ncafé~192.0.2.1 FR", "192.0.2.1"),
        ("format=ranges", "192.0.2.0~,~192.0.2.3", "192.0.2.0/30"),
        ("format=ranges column=2", "a,192.0.2.0,~192.0.2.3", "192.0.2.0/30"),
        ("column=ip", "name,ip~\na,~::1~\n~# b,::2", "::1"),
        ("countries=US", "::1,US~,CA\n::2,~CA,US", "::1"),
        ("asns=7", "net,asn\n::1,8\n::2,~7\n", "::2"),
        ("format=rir countries=US", "arin|US~|ipv4|192.0.2.1|1|20110811|assigned", "192.0.2.1"),
    ] {
        let list = list.replace('~', "\u{a0}");
        assert_eq!([with(flags, &list), with(flags, ansi(&list))], [expected; 2], "{list}");
    }
}

#[test]
fn no_byte_is_dropped_from_an_entry() {
    for list in ["192.0.\u{a0}2.1", "192.0.2.1²", "192.0.2.1–", "192.0.2.1\u{a0}–\u{a0}192.0.2.9"]
    {
        for flags in ["", "column=1"] {
            load(ansi(list), &options(flags)).expect_err(list);
        }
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
fn a_dash_or_quote_in_an_entry_is_refused_with_the_fix() {
    for entry in [
        "“192.0.2.1”",
        "192.0.2.1–192.0.2.9",
        "192.0.2.1 –192.0.2.9",
        "192.0.2.1 – 192.0.2.9",
        "::2 \u{a0}– ::3",
    ] {
        for flags in ["", "format=words", "column=1"] {
            needs_utf8(flags, &format!("{entry}\n"));
        }
        needs_utf8("column=2", &format!("a,::1\nb,{entry}\n"));
    }
    for (flags, list) in [
        ("", "Acme Inc:192.0.2.1 – 192.0.2.9"),
        ("", "add a 192.0.2.1–192.0.2.9"),
        ("", "define a = { 192.0.2.1–192.0.2.9 }"),
        ("", "[{\"ip\": \"::1\", \"note\": \"café\"}]"),
        ("format=ranges", "192.0.2.1,“192.0.2.9”"),
        ("format=ranges column=2", "a,192.0.2.1,“192.0.2.9”"),
    ] {
        needs_utf8(flags, list);
    }
    let (loaded, summary) = load(ansi("::1\n::2 – ::3\n"), &skipping()).unwrap();
    assert_eq!(loaded, "::1");
    assert!(summary.warnings[0].ends_with("save the file as UTF-8"), "{summary:?}");
}

#[test]
fn a_range_that_is_cut_off_after_its_dash_is_refused() {
    refused_with("", ansi("192.0.2.9\r\n192.0.2.1 –\r\n"), "as UTF-8");
}

#[test]
fn a_selector_never_silently_misses_a_cell() {
    needs_utf8("column=Réseau", "Nom;Réseau\na;192.0.2.1\n");
    needs_utf8("countries=NZ", "::1,NZ\n::2,“NZ”\n");
    needs_utf8("countries=US", "::1,“US”,CA\n");
    needs_utf8("asns=7", "net,asn\n::1,7\n::2,“7”\n");
    refused_with("format=rir", ansi("arin|“US”|ipv4|192.0.2.1|1|20110811|assigned"), "as UTF-8");
}
