//! Configs with very many values.

use std::fs;
use std::net::Ipv4Addr;

use xdpd_lists::Prefix;
use xdpd_policy::{Holder, Name, Set, Time, Url};

use super::budget::Budget;
use super::schema::Document;
use super::split::split;
use super::{Config, Source, export};

const EXPIRY: &str = "expires_at = 2999-01-01T00:00:00Z";

fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x0A00_0000 + 2 * number)
}

fn repeat(count: u32, item: impl Fn(Ipv4Addr) -> String) -> String {
    (0..count).map(address).map(item).collect()
}

fn load(text: &str) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("x.toml"), text).unwrap();
    Source::new(&dir.path().join("x.toml"), None).load().map_err(|cause| cause.message)
}

/// The ways to write `count` entries of the set `a`, each between other keys.
fn spellings(count: u32) -> [String; 4] {
    let strings = repeat(count, |address| format!("  '{address}', # a, b ] é\r\n"));
    let inline_tables = repeat(count, |address| format!("{{ prefix = '{address}', {EXPIRY} }},\n"));
    let tables = repeat(count, |address| format!("[[sets.a.entries]]\nprefix = '{address}'\n"));
    let other_set = "[sets.b]\nentries = ['::1']";
    [
        format!("version = 1\n[sets.a]\nentries = [\n{strings}]\nmin_prefix4 = 9\n{other_set}"),
        format!("version = 1\nsets.a.entries=[{}]", inline_tables.trim_end_matches([',', '\n'])),
        format!("version = 1\n{tables}{other_set}"),
        format!("version = 1\n{other_set}\n[sets.a]\nmin_prefix4 = 9\n{tables}"),
    ]
}

#[test]
fn entries_that_are_parsed_in_pieces_are_the_same_as_in_one_go() {
    let inline = |set: &Set| set.config.as_ref().map(|config| config.inline.clone());
    for count in [1023, 1024, 1025, 2048, 3000] {
        for text in spellings(count) {
            assert!(count < 1025 || !split(&text).pieces.is_empty());
            let loaded = load(&text).unwrap().layers;
            let source = Source::new(&loaded.file.path, None);
            let in_one_go = source.parse_unchecked(text.into()).unwrap();
            for (name, set) in &in_one_go.sets {
                assert!(inline(&loaded.sets[name]) == inline(set), "{name} of {count}");
            }
            assert_eq!(loaded.sets[&"a".parse::<Name>().unwrap()].file.len(), count as usize);
        }
    }
}

#[test]
fn a_mistake_in_a_late_piece_is_refused_with_its_own_line() {
    let entry = format!("'{}'", address(2500));
    for text in spellings(3000) {
        for mistake in ["'10.0.0.256'", "10", "'::1' '::2'", "'::1"] {
            let text = text.replace(&entry, mistake);
            let in_one_go = toml::from_str::<Document>(&text).err().unwrap().span().unwrap();
            let line = 1 + text[..in_one_go.start].matches('\n').count();
            let message = load(&text).unwrap_err();
            assert!(message.contains(&format!("line {line}: ")), "{mistake} {line}: {message}");
        }
    }
    let [strings, ..] = spellings(3000);
    let too_wide = load(&strings.replace(&entry, "'10.0.0.0/8'")).unwrap_err();
    assert!(too_wide.contains("line 3: ") && too_wide.contains("min_prefix4"), "{too_wide}");
    let later_key = load(&strings.replace("= 9", "= 'x'")).unwrap_err();
    assert!(later_key.contains("line 3005: "), "{later_key}");
    assert!(load(&strings[..strings.find(&entry).unwrap()]).unwrap_err().contains("unclosed"));
}

#[test]
fn the_export_of_a_large_set_loads_back() {
    let expiry = Time::now().after_seconds(3600);
    // An export has strings, tables, or strings and inline tables, depending on what expires.
    for (count, lasting) in [(300_000, 300_000), (60_000, 0), (60_000, 1)] {
        let mut layers = load("version = 1").unwrap().layers;
        let block = layers.sets.get_mut(&Name::block()).unwrap().held_by_mut(Holder::operator());
        for number in 0..count {
            let prefix = Prefix::from(std::net::IpAddr::from(address(number)));
            block.add(prefix, (number >= lasting).then_some(expiry));
        }
        let mut text = String::new();
        let exported =
            export(&layers, &layers.resolve().unwrap(), None, Url::redacted, |_, piece| {
                text += piece;
                true
            });
        exported.unwrap();
        let entries = |set: &Set| {
            set.entries().map(|entry| (entry.prefix, entry.expires_at)).collect::<Vec<_>>()
        };
        let again = load(&text).unwrap().layers;
        assert!(entries(&again.sets[&Name::block()]) == entries(&layers.sets[&Name::block()]));
    }
}

#[test]
fn other_masses_of_values_are_refused_before_they_are_parsed() {
    let rule = |ports: &str| format!("[[rules]]\nname = 'a'\naction = 'drop'\ndport = {ports}\n");
    let range = "'::1-ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe',";
    for text in [
        rule(&format!("[{}]", "1,".repeat(500_000))),
        rule(&format!("'{}1'", "1,".repeat(1_100_000))),
        rule(&format!("[{}]", "1,".repeat(1000))).repeat(500),
        format!("sets.a.entries = [{}]", range.repeat(5000)),
        format!("sets.a.entries = [{}[{}]]", "'::1',".repeat(2000), "1,".repeat(500_000)),
        format!("rules = [{}]", "{a=1},".repeat(100_000)),
        "a.b.c.d = 1\n".repeat(50_000),
    ] {
        let message = load(&format!("version = 1\n{text}")).unwrap_err();
        assert!(message.contains("name those in `files`"), "{message}");
    }
}

#[test]
fn drop_ins_share_one_budget() {
    let dir = tempfile::tempdir().unwrap();
    let ranges = "'2001:db8::1-2001:db8:ffff:ffff:ffff:ffff:ffff:fffe',".repeat(1500);
    for number in 1..=4 {
        let text = format!("sets.s{number}.entries = [{ranges}]");
        fs::write(dir.path().join(format!("{number}.conf")), text).unwrap();
    }
    fs::write(dir.path().join("x.toml"), "version = 1\ninclude = ['*.conf']").unwrap();
    let message = Source::new(&dir.path().join("x.toml"), None).load().unwrap_err().message;
    assert!(message.contains("3.conf: ") && message.contains("the files before it"), "{message}");
}

#[test]
fn the_most_rules_fit_the_budget_with_many_fields_each() {
    let fields = "name = 'r', src = ['192.0.2.1', '192.0.2.9', '2001:db8::/32'], dst = '10.0.0.0/8', \
        proto = 'tcp', sport = '1024-65535', dport = [80, 443], tcp_flags = 'syn,!ack', \
        action = 'pass', limit = [{ rate = '100/s', per = 'src' }, { rate = '1gbit' }]";
    let inline = format!("rules = [{}]", format!("{{ {fields} }},\n").repeat(16_384));
    let tables = toml::to_string_pretty(&toml::from_str::<Document>(&inline).unwrap()).unwrap();
    for text in [inline, tables] {
        Budget::default().admit(&text).unwrap();
    }
}
