//! Access control: who may call the API, how callers are logged, and that their input is contained.

mod bounds;
pub mod certificates;
mod tls;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use tonic::Code;
use xdpd_lab::{Daemon, Lab, Ran, binary, run};
use xdpd_proto::v1::{
    AddEntriesRequest, AddRuleRequest, AttachRequest, Rule, SetForwardRequest, SetPoolRequest,
};

use crate::lifecycle::no_gap::resources::files_in;
use crate::support::probe::is_member;

const GROUP: u32 = 4242;
const USER: u32 = 4321;

#[test]
fn the_group_of_the_socket_decides_and_the_log_names_the_caller() {
    let lab = Lab::enter();
    // Copy xdpctl, since an ordinary user may have no access to the build folder.
    fs::set_permissions(lab.dir(), Permissions::from_mode(0o755)).unwrap();
    fs::copy(binary("xdpctl"), lab.dir().join("xdpctl")).unwrap();
    let mut daemon = Daemon::new(&lab, "");
    let setpriv = format!("setpriv --regid={GROUP} --clear-groups --pdeathsig=keep");
    daemon.launcher.splice(..0, setpriv.split(' ').map(Into::into));
    daemon.resume();
    let socket = fs::metadata(daemon.path("xdpd.sock")).unwrap();
    assert_eq!((socket.mode() & 0o777, socket.gid()), (0o660, GROUP));

    let block_as = |group| {
        let mut xdpctl = Command::new(daemon.path("xdpctl"));
        xdpctl.args(["block", "10.0.0.1"]).env("XDPD_SOCKET", daemon.path("xdpd.sock"));
        xdpctl.stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = xdpctl.uid(USER).gid(group).spawn().unwrap();
        (child.id(), Ran::from(child.wait_with_output().unwrap()))
    };
    block_as(GROUP + 1).1.ends(3, &["group"]);
    assert!(!is_member(&daemon, "block", "10.0.0.1"));
    let (pid, ran) = block_as(GROUP);
    ran.ok();
    assert_logged(&daemon, &["10.0.0.1", &format!("uid={USER} pid={pid}")]);
}

#[track_caller]
fn assert_logged(daemon: &Daemon, words: &[&str]) {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(daemon.log().lines().any(has_all), "no line has {words:?}");
}

#[tokio::test]
async fn a_name_cannot_escape_a_pin_path_a_label_or_a_log_line() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, "");
    let (mut client, pins) = (daemon.client().await, files_in(Path::new("/sys/fs/bpf")));
    let long = "x".repeat(100_000);
    for name in ["", "..", "../out", "/out", "a\nforged", "a\u{1b}[2J", "a\0b", "a\"} 1", &long] {
        let (name, entries) = (|| name.to_owned(), vec!["10.0.0.1".into()]);
        let rule = Some(Rule { name: name(), action: "drop".into(), ..Default::default() });
        let answers = [
            client.attach(AttachRequest { interfaces: vec![name()], ..Default::default() }).await,
            client.add_rule(AddRuleRequest { rule, ..Default::default() }).await,
            client
                .add_entries(AddEntriesRequest { set: name(), entries, ..Default::default() })
                .await,
            client.set_pool(SetPoolRequest { name: name(), ..Default::default() }).await,
            client.set_forward(SetForwardRequest { name: name(), ..Default::default() }).await,
        ];
        for refusal in answers.map(Result::unwrap_err) {
            assert_eq!(refusal.code(), Code::InvalidArgument, "{refusal:?}");
            assert!(!refusal.message().contains(char::is_control), "{refusal:?}");
        }
    }
    assert_eq!(files_in(Path::new("/sys/fs/bpf")), pins);

    // The kernel accepts this odd interface name, so xdpd has to escape it.
    run(r#"ip link add ..a"b\,}c type veth peer name other"#);
    daemon.ctl(r#"attach ..a"b\,}c"#);
    assert!(daemon.scrape().contains(r#"interface="..a\"b\\,}c""#));
    let new: Vec<_> = files_in(Path::new("/sys/fs/bpf")).difference(&pins).cloned().collect();
    let folders: Vec<_> = new.iter().map(|pin| pin.parent().unwrap()).collect();
    let ours = ["entry-1", "links", "xsk"].map(|name| Path::new("/sys/fs/bpf/xdpd").join(name));
    assert_eq!(folders, ours, "{new:?}");
    for line in daemon.log().lines() {
        let starts_with_the_time = line.starts_with(|c: char| c.is_ascii_digit());
        assert!(starts_with_the_time && !line.contains(char::is_control), "{line:?}");
    }
}
