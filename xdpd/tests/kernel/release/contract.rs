//! Scripts and clients that were written for the last release keep working: flags, JSON, metrics,
//! configs and the API.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use prost::Message;
use prost_types::{DescriptorProto, FileDescriptorProto};
use serde_json::{Value, json};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use xdpd_lab::{Daemon, Lab, Ran, pin_to_cpu};

use super::{Build, incompatibility};

const CONFIG: &str = "
    interfaces.eth0.default = 'cpu:fixed'
    pools.fixed.cpus = '0'
    sets.bad = { entries = ['10.9.0.0/16'], exclude = ['10.9.1.0/24'] }
    rules = [{ name = 'bad', src = '@bad', action = 'drop' }]";
const CHANGES: [&str; 26] = [
    "attach eth1 --mode generic --default drop --malformed pass --neighbors pass --block false",
    "block 10.0.0.1 10.0.1.0/24 10.0.2.1-10.0.2.6 --ttl 1h",
    "--confirm 1h block 10.0.0.2",
    "confirm",
    "unblock 10.0.0.2 --confirm 1h",
    "rollback",
    "block 10.0.0.7 10.0.0.8 --by waf --reason injection",
    "unblock 10.0.0.8 --by waf",
    "guard set --mode report --threshold 500mbit --hold 5m --exclude 10.8.0.0/16",
    "rule add held --state none --payload 0:ff --dscp 46 --log --comment why --action reject",
    "rule replace held --fragment later --action drop",
    "set add some 10.1.0.0/16 2001:db8::/32",
    "set del some 10.1.0.0/16",
    "set load more list.txt --skip-invalid",
    "pool set both --cpus 0-1 --queue-size 512 --balance adaptive --wake-rate 0",
    "forward set out --devices eth1 --dst-mac 02:00:00:00:00:09 --push-vlan 5",
    "rule add out --interfaces eth0 --proto udp --dport 10 --action forward:out",
    "rule add syn --tcp-flags syn,!ack --limit 9/s --per src --action pass --ttl 1h --before out",
    "reload --dry-run",
    "reload --set bad",
    "block 10.0.0.256",
    "attach eth9",
    "unblock 10.0.1.1",
    "rule del bad",
    "pool del fixed",
    "set load more absent.txt",
];
const QUERIES: [&str; 24] = [
    "status",
    "stats",
    "rule list",
    "pool list",
    "forward list",
    "set list",
    "set list block",
    "set test bad 10.9.0.1",
    "set test bad 10.9.1.1",
    "explain --interface eth0 --src 10.9.0.1",
    "explain --interface eth0 --dport 10",
    "why 10.0.0.7",
    "why 10.0.0.8",
    "guard status",
    "guard log",
    "doctor eth0",
    "export",
    "rule del out",
    "forward del out",
    "pool del both",
    "set destroy some",
    "detach --all",
    // Remove this ban first, since `reset` no longer removes other holders' entries. See the
    // changelog.
    "unblock 10.0.0.7 --by waf",
    "reset",
];
/// JSON keys whose values differ from one run to the next.
const RUN_DEPENDENT_KEYS: [&str; 15] = [
    "packets_per_second",
    "bits_per_second",
    "added_at",
    "ended_at",
    "history_since",
    "calm_samples",
    "config",
    "expires_at",
    "confirm_by",
    "ledger_started_at",
    "time_ms",
    "bulks",
    "bulk_average",
    "schedules",
    "severity",
];

fn answer(daemon: &Daemon, line: &str) -> Value {
    let ran = daemon.try_ctl(&format!("-o json {line}"));
    let output: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    json!({ "line": line, "exit": ran.status, "output": output })
}

/// Runs an operator's session. Returns each command's answer, and the names of the metrics and the
/// API's calls and fields.
fn session(server: &Build, client: &Build) -> (Vec<Value>, BTreeSet<String>) {
    let lab = Lab::enter();
    let peers = [lab.peer(0), lab.peer(1)];
    let mut daemon = server.daemon(&lab, CONFIG);
    daemon.xdpctl = client.0.join("xdpctl");
    daemon.resume();
    lab.write("list.txt", "10.2.0.0/16\n10.2.0.256\n10.3.0.1,US\n");
    let mut answers: Vec<_> = CHANGES.iter().map(|line| answer(&daemon, line)).collect();

    let packets = [peers[0].udp(9), peers[0].udp(10), peers[0].udp(9).from("10.0.0.1")];
    let wire = peers[0].wire();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin_to_cpu(0);
            wire.send(
                packets
                    .iter()
                    .map(|packet| packet.to_owned().to("192.0.2.1", packet.dport).bytes()),
            );
        });
    });
    daemon.expect("cpumap_processed_packets_total", 1);
    daemon.expect("packets_total interface=eth0", 3);
    daemon.expect_balance();
    let mut names = series(&daemon.scrape());
    names.extend(api(&daemon));
    answers.extend(QUERIES.iter().map(|line| answer(&daemon, line)));
    (answers, names)
}

/// Each metric's type, and each series with its labels.
fn series(page: &str) -> BTreeSet<String> {
    let kept = page.lines().filter(|line| !line.starts_with("# HELP"));
    let names = kept.map(|line| match line.rsplit_once(' ') {
        _ if line.starts_with("xdpd_build_info") => line.split('=').next().unwrap(),
        Some((series, _)) if !line.starts_with('#') => series,
        _ => line,
    });
    names.map(String::from).collect()
}

/// Describes each RPC and message field in one line, with everything that a client depends on.
fn api(daemon: &Daemon) -> Vec<String> {
    fn fields(message: &DescriptorProto) -> Vec<String> {
        let own = message.field.iter().map(|field| {
            let (name, kind) = (field.name(), (field.label(), field.r#type(), field.type_name()));
            format!(
                "{}.{name} = {} {kind:?} {}",
                message.name(),
                field.number(),
                field.oneof_index.is_some()
            )
        });
        own.chain(message.nested_type.iter().flat_map(fields)).collect()
    }
    let (mut lines, mut files) = (Vec::new(), vec!["xdpd/v1/xdpd.proto".to_owned()]);
    while let Some(name) = files.pop() {
        let file = descriptor(daemon, name);
        lines.extend(file.message_type.iter().flat_map(fields));
        for service in &file.service {
            let calls = service.method.iter();
            lines.extend(
                calls.map(|call| format!("{}.{} {call:?}", file.package(), service.name())),
            );
        }
        files.extend(file.dependency);
    }
    assert!(lines.iter().any(|line| line.starts_with("Rule.dport = 8")), "{lines:?}");
    lines
}

fn descriptor(daemon: &Daemon, name: String) -> FileDescriptorProto {
    let message_request = Some(MessageRequest::FileByFilename(name));
    let question =
        tokio_stream::once(ServerReflectionRequest { message_request, ..Default::default() });
    let answer = daemon.call(async |_| {
        let mut client = ServerReflectionClient::new(daemon.channel().await);
        client.server_reflection_info(question).await.unwrap().get_mut().message().await
    });
    match answer.unwrap().unwrap().message_response {
        Some(MessageResponse::FileDescriptorResponse(files)) => {
            FileDescriptorProto::decode(&files.file_descriptor_proto[0][..]).unwrap()
        }
        other => panic!("{other:?}"),
    }
}

#[needs(release)]
#[test]
fn its_client_json_metrics_and_api_keep_working() {
    let current = Build::current();
    let release = Build::release();
    let (old_answers, old_names) = session(&release, &release);
    for client in [&release, &current] {
        let (answers, names) = session(&current, client);
        for (old, new) in old_answers.iter().zip(&answers) {
            assert_eq!(
                incompatibility(old, new, &RUN_DEPENDENT_KEYS),
                None,
                "{} by {}",
                old["line"],
                client.0.display()
            );
        }
        assert_eq!(old_names.difference(&names).next(), None);
    }
}

#[needs(release)]
#[test]
fn a_request_that_it_could_misread_is_not_sent_to_it() {
    let lab = Lab::enter();
    let _peer = lab.peer(0);
    let mut daemon = Build::release().daemon(&lab, "[interfaces.eth0]");
    daemon.xdpctl = Build::current().0.join("xdpctl");
    daemon.resume();
    lab.write("list", "10.0.0.1");
    for line in ["reset", "set load block list", "rule add x --action drop", "explain --dport 1"] {
        daemon.try_ctl(line).ends(1, &["is older than this xdpctl", "restart"]);
    }
    daemon.try_ctl("backup file").ends(1, &["too old"]);
    for line in ["status", "export", "rule list", "rollback"] {
        daemon.ctl(line);
    }
}

/// Each command with each of its flags, as the help shows them.
fn flags(build: &Build, program: &str, command: &str) -> BTreeSet<(String, String)> {
    let mut help = Command::new(build.0.join(program));
    let help = Ran::of(help.args(command.split_whitespace()).arg("-h")).ok().stdout;
    // A wrapped description is indented further than a flag, and may start with a dash too.
    let described =
        help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    let words = described.flat_map(|line| {
        line.split([' ', ','])
            .filter(|word| !word.is_empty())
            .take_while(|word| word.starts_with('-'))
    });
    let inner = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let inner = inner.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let inner =
        inner.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let inner = inner.flat_map(|name| flags(build, program, &format!("{command} {name}")));
    words.map(|flag| (format!("{program}{command}"), flag.to_owned())).chain(inner).collect()
}

#[needs(release)]
#[test]
fn its_flags_are_all_there() {
    for program in ["xdpd", "xdpctl"] {
        let [old, new] =
            [Build::release(), Build::current()].map(|build| flags(&build, program, ""));
        assert!(old.len() > 10, "{old:?}");
        assert_eq!(old.difference(&new).next(), None);
    }
}

/// Checks a config, starts a daemon with it, and returns the listings of the resulting policy.
fn load(build: &Build, config: &[u8]) -> Value {
    let lab = Lab::enter();
    let _peers = (lab.peer(0), lab.peer(1));
    let mut daemon = build.daemon(&lab, "");
    lab.write("xdpd.toml", config);
    Ran::of(daemon.command().arg("--check")).ok();
    // Start instead of reloading, since only a start accepts a config that names absent CPUs.
    daemon.resume();
    let lines = ["status", "rule list", "pool list", "forward list"];
    lines.iter().map(|line| answer(&daemon, line)).collect()
}

#[needs(release, host_tools)]
#[test]
fn its_configs_mean_the_same() {
    let release = Build::release();
    let deploy = release.0.join("source/deploy");
    let examples =
        fs::read_dir(deploy.join("examples")).unwrap().map(|entry| entry.unwrap().path());
    let mut configs: Vec<_> = examples.filter(|path| path.is_file()).collect();
    configs.push(deploy.join("xdpd.toml"));
    assert!(configs.len() >= 10, "{configs:?}");
    for path in configs {
        let config = fs::read(&path).unwrap();
        let (old, new) = (load(&release, &config), load(&Build::current(), &config));
        assert_eq!(incompatibility(&old, &new, &RUN_DEPENDENT_KEYS), None, "{}", path.display());
    }
}

#[needs(release, host_tools)]
#[test]
fn a_client_made_from_its_proto_files_works() {
    let release = Build::release();
    crate::api::python::try_the_example_of(&release.0.join("source"));
}
