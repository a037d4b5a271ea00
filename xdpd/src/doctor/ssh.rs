//! Checks that the policy keeps open SSH sessions alive, and lets their clients log in again.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use xdpd_dataplane::Assumed;
use xdpd_dataplane::TestRun;
use xdpd_policy::error::{Result, shell_word};
use xdpd_policy::{DeviceName, Name, Segment};
use xdpd_proto::v1::{Fate, PacketFields};

use super::findings::Findings;
use super::findings::Severity::Problem;
use crate::engine::{Handle, Snapshot};
use crate::insight::explain::Evaluator;
use crate::insight::frames;

const ESTABLISHED: &str = "01";
const MAX_SESSIONS: usize = 256;

pub fn check(
    findings: &mut Findings,
    engine: &Handle,
    snapshot: &Snapshot,
    interfaces: &[DeviceName],
    more_ports: &[u32],
) -> Result<()> {
    let sessions = sessions(&ports(more_ports));
    for name in interfaces {
        let Some(device) = snapshot.host.device(name) else { continue };
        let here =
            sessions.iter().filter(|(local, _)| snapshot.host.may_receive(device, local.ip()));
        let here = here.collect_vec();
        if here.is_empty() {
            findings.check("ssh", name, "no SSH sessions are open", None);
            continue;
        }
        let mut cut_off = None;
        if let Some(compiled) = engine.compiled_interface(name.clone())? {
            let run = TestRun::load(compiled, &snapshot.view, 0, false)?;
            let mut evaluator = Evaluator::new(run, &snapshot.host);
            for (kind, &&(local, remote)) in Segment::BOTH.into_iter().cartesian_product(&here) {
                let frame = frames::build(&segment(kind, remote, local), Some(device))?;
                let fate = evaluator.fate(
                    &frame.bytes,
                    Assumed { state: Some(kind.state()), is_known: Some(true) },
                )?;
                if !(fate.action == "pass" || fate.action.starts_with("cpu:")) {
                    cut_off = Some((kind, local, remote, fate));
                    break;
                }
            }
        }
        let fault = cut_off.map(|(kind, local, remote, fate)| {
            let why = fate.rule.as_ref().map_or(fate.reason.clone(), |rule| format!("rule {rule}"));
            let subject = match kind {
                Segment::Data => format!("the SSH session from {remote}"),
                Segment::NewSyn => format!("a new SSH login from {}", remote.ip()),
            };
            let message = format!("{subject} gets {} ({why})", fate.action);
            (Problem, message, fix(snapshot, name, &fate, local, remote))
        });
        let fine =
            format!("all SSH sessions get through ({} open), and so would new logins", here.len());
        findings.check("ssh", name, fine, fault);
    }
    Ok(())
}

fn fix(
    snapshot: &Snapshot,
    interface: &DeviceName,
    fate: &Fate,
    local: SocketAddr,
    remote: SocketAddr,
) -> String {
    if let (Some(entry), "block") = (&fate.entry, &*fate.reason) {
        let from_file =
            snapshot.state.layers.sets[&Name::block()].file.container(remote.ip().into());
        let path = shell_word(&snapshot.state.layers.file.path.display().to_string());
        return match from_file {
            Some(_) => format!(
                "$EDITOR {path} && xdpctl reload  # add {} to exclude under [sets.block]",
                remote.ip()
            ),
            None => format!("xdpctl unblock {entry}"),
        };
    }
    let is_free = |name: &String| snapshot.policy.rule_position(name).is_none();
    let name = (1..).map(|number| format!("keep-ssh-{number}")).find(is_free).unwrap_or_default();
    let before = fate.rule.as_ref().map(|rule| format!(" --before {rule}")).unwrap_or_default();
    let (on, source, port) = (shell_word(interface), remote.ip(), local.port());
    format!(
        "xdpctl rule add {name} --interfaces {on} --src {source} --proto tcp --dport {port} --action pass{before}"
    )
}

fn segment(kind: Segment, from: SocketAddr, to: SocketAddr) -> PacketFields {
    let (flags, length) = if kind == Segment::Data { ("ack,psh", "120") } else { ("syn", "80") };
    PacketFields {
        src: Some(from.ip().to_string()),
        dst: Some(to.ip().to_string()),
        sport: Some(from.port().to_string()),
        dport: Some(to.port().to_string()),
        tcp_flags: Some(flags.into()),
        length: Some(length.into()),
        ..PacketFields::default()
    }
}

fn ports(more: &[u32]) -> BTreeSet<u32> {
    let included = fs::read_dir("/etc/ssh/sshd_config.d").into_iter().flatten().flatten();
    let paths = included.map(|file| file.path()).chain(["/etc/ssh/sshd_config".into()]);
    let texts = paths.filter_map(|path| fs::read_to_string(path).ok());
    let text = texts.collect_vec().join("\n").to_lowercase();
    let configured =
        text.lines().filter_map(|line| line.trim().strip_prefix("port")?.trim().parse().ok());
    configured.chain([22]).chain(more.iter().copied()).collect()
}

/// Returns the local and remote address of each established connection from another host.
fn sessions(ports: &BTreeSet<u32>) -> Vec<(SocketAddr, SocketAddr)> {
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"]
        .map(|path| fs::read_to_string(path).unwrap_or_default());
    let connections = tables.iter().flat_map(|table| table.lines()).filter_map(|line| {
        let (_, local, remote, state) = line.split_whitespace().next_tuple()?;
        (state == ESTABLISHED).then_some((endpoint(local)?, endpoint(remote)?))
    });
    let is_ssh = |(local, remote): &(SocketAddr, SocketAddr)| {
        ports.contains(&local.port().into())
            && local.ip() != remote.ip()
            && !remote.ip().is_loopback()
    };
    connections.filter(is_ssh).take(MAX_SESSIONS).collect()
}

/// Parses an address of /proc/net/tcp, which is printed as 32-bit words in native byte order.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word =
        |index| Some(u32::from_str_radix(address.get(index..index + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
