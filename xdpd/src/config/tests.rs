use std::fs;
use std::path::Path;

use super::{Config, Source, export};
use xdpd_policy::{Holder, Name, Time};

fn prefix(text: &str) -> xdpd_lists::Prefix {
    text.parse::<xdpd_lists::Block>().unwrap().prefixes().next().unwrap()
}

fn load(dir: &Path, text: impl AsRef<[u8]>) -> Result<Config, String> {
    fs::write(dir.join("x.toml"), text).unwrap();
    Source::new(&dir.join("x.toml"), None).load().map_err(|cause| cause.message)
}

#[test]
fn a_mistake_is_refused_by_file_line_and_cause() {
    let dir = tempfile::tempdir().unwrap();
    for (text, line, cause) in [
        ("[interfaces.eth0]\nmod = 'auto'", 3, "unknown field `mod`"),
        ("[interfaces.eth0]\n\ndefault = 'cpu:w'", 4, "there is no pool w"),
        ("[interfaces.'a/b']", 2, "not a valid interface name"),
        ("[pools.w]\ncpus = '3-1'", 3, "reversed"),
        ("[pools.w]\ncpus = 1\nqueue_size = 0", 4, "queue_size goes from 1"),
        ("[sets.a]\nfiles = ['absent']", 3, "absent: No such file"),
        ("[sets.a]\nmin_prefix4 = 9\nentries = ['10.0.0.0/8']", 4, "wider than min_prefix4"),
        ("[[rules]]\nname = 'a'\naction = 'drop'\nsrc = []", 5, "the list is empty"),
        ("[[rules]]\nname = 'a'\naction = 'drop'\nsrc = 'bad'", 5, "write @bad"),
        (
            "[[rules]]\nname = 'a'\naction = 'drop'\n[[rules]]\nname = 'a'\naction = 'pass'",
            6,
            "two rules",
        ),
        ("[[rules]]\nname = 'a'\naction = 'drop'\nlimit = { rate = '1/s' }", 5, "drops them all"),
        ("[[rules]]\nname = “a”", 3, "curly quotes"),
        ("[guard]\nmode = 'on'", 3, "enforce"),
        ("[guard]\nthreshold = 20000", 3, "/s"),
        ("[guard]\nhold = '0s'", 3, "1h"),
        ("[guard]\n\nexclude = ['@absent']", 4, "there is no set absent"),
        ("[guard]\nwebhook = 'example.org/hook'", 3, "https://"),
        ("[sflow]\nsample = 100", 2, "collector"),
        ("[sflow]\ncollector = 'udp://192.0.2.9'", 3, "not a collector"),
        ("[sflow]\ncollector = '192.0.2.9'\nsample = 0", 4, "nonzero"),
    ] {
        let message = load(dir.path(), format!("version = 1\n{text}")).unwrap_err();
        assert!(
            message.contains(&format!("x.toml: line {line}: ")) && message.contains(cause),
            "{message}"
        );
    }
    assert!(load(dir.path(), "").unwrap_err().contains("version = 1"));
    assert!(load(dir.path(), "version = 2\nnew_key = 1").unwrap_err().contains("version 1, not 2"));
}

const FULL: &str = r#"version = 1
[interfaces."eth0.7"]
default = "cpu:w"
batching = "50us"
[sets.bad]
files = ["bad.txt"]
entries = ["192.0.2.1-192.0.2.6", { prefix = "2001:db8::/32", expires_at = 2999-01-01T00:00:00Z }]
exclude = ["10.0.0.0/8"]
[pools.w]
cpus = [0, "2-3"]
[forwards.up]
devices = "eth1"
push_vlan = 5
[guard]
mode = "report"
threshold = "500mbit"
hold = "5m"
exclude = ["@bad", "192.0.2.0/24"]
webhook = "https://example.org/hook?to=noc"
[sflow]
collector = "2001:db8::9"
sample = 4096
[[rules]]
name = "syn"
src = ["@bad", "::/0"]
dport = [80, "1024-2048"]
tcp_flags = ["syn,!ack", "rst"]
limit = [{ rate = "200/s", per = "src" }, { rate = "1gbit" }]
mark = 7
action = "cpu:w"
"#;

#[test]
fn a_config_saved_on_windows_means_the_same() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("bad.txt"), "198.51.100.7\n").unwrap();
    let windows = format!("\u{FEFF}{}", FULL.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let clean = load(dir.path(), FULL).unwrap().layers;
    for bytes in [windows.into_bytes(), utf16] {
        let other = load(dir.path(), bytes).unwrap().layers;
        assert!(other.file.policy == clean.file.policy && other.has_same_entries(&clean));
    }
}

#[test]
fn an_export_loads_back_as_the_same_policy() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("bad.txt"), "198.51.100.7\n").unwrap();
    let mut layers = load(dir.path(), FULL).unwrap().layers;
    let block = &mut layers.sets.get_mut(&Name::block()).unwrap().held_by_mut(Holder::operator());
    block.add(prefix("203.0.113.0/24"), None);
    block.add(prefix("203.0.113.9"), Some(Time::now().after_seconds(60)));
    for lists in [None, Some(dir.path())] {
        let mut config = String::new();
        export(
            &layers,
            &layers.resolve().unwrap(),
            lists,
            xdpd_policy::Url::redacted,
            |file, text| {
                if file.is_empty() {
                    config += text
                } else {
                    fs::write(dir.path().join(file), text).unwrap()
                }
                true
            },
        )
        .unwrap();
        let again = load(dir.path(), &config).unwrap().layers;
        assert_eq!(again.resolve().unwrap(), layers.resolve().unwrap());
        for (name, set) in &layers.sets {
            let entries = |set: &xdpd_policy::Set| {
                set.entries().map(|entry| (entry.prefix, entry.expires_at)).collect::<Vec<_>>()
            };
            assert_eq!(
                (entries(&again.sets[name]), again.sets[name].exclude()),
                (entries(set), set.exclude())
            );
        }
    }
}
