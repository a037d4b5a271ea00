//! The checks of interfaces and egress devices.

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_host::Device;
use xdpd_host::ethtool::Features;
use xdpd_host::obstacles::{Obstacle, mtu_obstacle};
use xdpd_policy::error::shell_word;
use xdpd_policy::{Action, DeviceName, Mode};

use super::findings::Severity::{Problem, Warning};
use super::findings::{Fault, Findings};
use crate::engine::Snapshot;

pub fn check(findings: &mut Findings, snapshot: &Snapshot, interfaces: &[DeviceName]) {
    let mut hazards = snapshot.hazards().into_group_map();
    for name in interfaces {
        let word = shell_word(name);
        let fault = match snapshot.view.unattached.get(name) {
            Some(why) => {
                Some((Problem, why.clone(), format!("ip link show {word} && xdpctl attach {word}")))
            }
            None if snapshot.view.attached.contains_key(name) => None,
            None => {
                Some((Warning, "it is not in the policy".into(), format!("xdpctl attach {word}")))
            }
        };
        findings.check("attached", name, "the policy is in force", fault);
        let Ok(device) = snapshot.host.ethernet(name) else { continue };
        if snapshot.view.attached.contains_key(name) {
            let fault = generic_mode(snapshot, name);
            findings.check("generic-mode", name, "the mode is as configured", fault);
        }
        driver(findings, snapshot, name, device, hazards.remove(name).unwrap_or_default());
        findings.check("mtu", name, format!("MTU {}", device.mtu), mtu(snapshot, name, device));
        let fault = vlan_offload(snapshot, name, device);
        findings.check("vlan-offload", name, "no tag is hidden or lost", fault);
        if device.driver == "veth" {
            let fault = checksum_offload(snapshot, name, device);
            findings.check("checksum-offload", name, "checksums survive", fault);
        }
    }
    let refusing = snapshot.refusing_egresses().map(|device| device.index).collect_vec();
    for name in interfaces.iter().flat_map(|name| egresses(snapshot, name)).unique() {
        findings.check("egress", name, "it can transmit", egress(snapshot, name, &refusing));
    }
}

fn driver(
    findings: &mut Findings,
    snapshot: &Snapshot,
    name: &DeviceName,
    device: &Device,
    hazards: Vec<Obstacle>,
) {
    let fine = match device.known_driver() {
        Some(driver) => format!("the policy stays within the limits of {}", driver.name),
        None => format!("nothing is known of {}", device.driver),
    };
    let faults = hazards.into_iter().map(|Obstacle { cause, cure }| {
        Some((Problem, cause, cure.unwrap_or_else(|| to_generic(snapshot, name))))
    });
    let forgetful = (device.is_native() && snapshot.host.resets(device).is_some()).then(|| {
        let message = "its driver forgets a native program at each reset, and it is unfiltered until xdpd notices";
        Some((Warning, message.into(), to_generic(snapshot, name)))
    });
    for fault in faults.chain(forgetful).pad_using(1, |_| None) {
        findings.check("driver", name, &fine, fault);
    }
}

/// Returns the command that switches to generic mode. If a rule both marks and steers to a CPU,
/// generic mode is impossible, so this returns the command that lists the rules.
pub fn to_generic(snapshot: &Snapshot, name: &DeviceName) -> String {
    snapshot.reattach(name, Mode::Generic).unwrap_or("xdpctl rule list".into())
}

fn egresses<'a>(snapshot: &'a Snapshot, interface: &DeviceName) -> Vec<&'a DeviceName> {
    let actions = snapshot.policy.actions_on(interface).into_iter();
    let devices = actions.flat_map(|action| snapshot.policy.egresses(action));
    devices.sorted().collect()
}

fn generic_mode(snapshot: &Snapshot, name: &DeviceName) -> Option<Fault> {
    snapshot.view.attached.get(name).filter(|link| link.generic)?;
    let obstacles = snapshot.obstacles(name);
    let why = obstacles.iter().map(|obstacle| &obstacle.cause).join("; ");
    let why =
        if why.is_empty() { "nothing is known to keep it from native mode now" } else { &why };
    let again = match snapshot.host.device(name).filter(|device| device.is_stacked()) {
        // Reattaching would not help a stacked device, and would leave it briefly unfiltered.
        Some(device) => format!("ls -d /sys/class/net/{}/lower_*", shell_word(&device.name)),
        // Suggest `auto`: it falls back if native mode fails, while `native` would leave no filter.
        None => snapshot.reattach(name, Mode::Auto)?,
    };
    let fix =
        obstacles.iter().filter_map(|obstacle| obstacle.cure.as_ref()).chain([&again]).join(" && ");
    Some((Warning, format!("it is in generic mode, which is several times slower: {why}"), fix))
}

fn mtu(snapshot: &Snapshot, name: &DeviceName, device: &Device) -> Option<Fault> {
    let forwards =
        snapshot.policy.actions_on(name).into_iter().filter(|action| **action != Action::Route);
    let egresses = forwards.flat_map(|action| snapshot.policy.egresses(action));
    let devices = egresses.filter_map(|name| snapshot.host.device(name));
    let smallest = devices.min_by_key(|device| (device.mtu, device.index));
    if let Some(egress) = smallest.filter(|egress| egress.mtu < device.mtu) {
        let message = format!(
            "its frames of up to {} bytes do not fit {}, with MTU {}",
            device.mtu, egress.name, egress.mtu
        );
        let fix = format!("ip link set {} mtu {}", shell_word(&egress.name), device.mtu);
        return Some((Problem, message, fix));
    }
    // Skip native mode, where the "driver" check already reports an MTU that is too large.
    let is_native = snapshot.view.attached.get(name).is_some_and(|link| !link.generic);
    let mut ports = snapshot.host.with_members(device).filter(|_| !is_native);
    let Obstacle { cause, cure } = ports.find_map(|port| mtu_obstacle(port, device))?;
    Some((Warning, cause, cure?))
}

fn vlan_offload(snapshot: &Snapshot, name: &DeviceName, device: &Device) -> Option<Fault> {
    let rule = snapshot.policy.rules_on(name).find(|rule| rule.has(Field::Vlan));
    let harm = match rule {
        Some(rule) => format!("hides them from rule {}", rule.name),
        None if snapshot.policy.actions_on(name).iter().any(|action| action.diverts()) => {
            "loses them in a redirect".into()
        }
        None => return None,
    };
    let mut ports = snapshot.host.with_members(device);
    if let Some(port) = ports.find(|port| is_on(port, "rx-vlan-hw-parse")) {
        let fix = format!("ethtool -K {} rxvlan off", shell_word(&port.name));
        return Some((Problem, format!("{} strips VLAN tags, which {harm}", port.name), fix));
    }
    let peer = veth_peer(snapshot, device)
        .filter(|peer| rule.is_some() && is_on(peer, "tx-vlan-hw-insert"))?;
    let fix = format!("ethtool -K {} txvlan off", shell_word(&peer.name));
    let message = format!("its peer {} passes VLAN tags beside the frame, which {harm}", peer.name);
    Some((Warning, message, fix))
}

fn is_on(device: &Device, feature: &str) -> bool {
    Features::of(&device.name).is_ok_and(|features| features.is_active(feature))
}

fn veth_peer<'a>(snapshot: &'a Snapshot, device: &Device) -> Option<&'a Device> {
    device.peer.filter(|_| device.driver == "veth").and_then(|index| snapshot.host.by_index(index))
}

/// Checks the veth peer's offload. For a peer in another namespace, guesses from this end's.
fn checksum_offload(snapshot: &Snapshot, name: &DeviceName, device: &Device) -> Option<Fault> {
    snapshot.policy.actions_on(name).into_iter().find(|action| action.diverts())?;
    let offloads = |device: &Device| is_on(device, "tx-checksum-ip-generic");
    let harm = "leaves TCP and UDP checksums unfinished, which a redirect makes permanent";
    match veth_peer(snapshot, device) {
        Some(peer) => offloads(peer).then(|| {
            let fix = format!("ethtool -K {} tx off", shell_word(&peer.name));
            (Problem, format!("its peer {} {harm}", peer.name), fix)
        }),
        None => offloads(device).then(|| {
            let word = shell_word(name);
            let fix =
                format!("ethtool -K {word} tx off; ip netns exec NAMESPACE ethtool -K PEER tx off");
            (Warning, format!("by default its peer, in another namespace, {harm}"), fix)
        }),
    }
}

fn egress(snapshot: &Snapshot, name: &DeviceName, refusing: &[u32]) -> Option<Fault> {
    let word = shell_word(name);
    let device = match snapshot.host.ethernet(name) {
        Ok(device) => device,
        Err(cause) => {
            let mut forwards = snapshot.policy.forwards.iter();
            let (forward_name, forward) =
                forwards.find(|(_, forward)| forward.devices().contains(name))?;
            let others = forward.devices().iter().filter(|other| *other != name);
            let others = others.map(|other| shell_word(other)).join(",");
            let others = if others.is_empty() { "DEVICE".into() } else { others };
            let fix = format!("xdpctl forward set {forward_name} --devices {others}");
            return Some((Problem, cause.message, fix));
        }
    };
    if !device.is_running {
        let fix = format!("ip link set {word} up");
        return Some((Problem, "it is down, or has no carrier".into(), fix));
    }
    let fix = match (veth_peer(snapshot, device), &*device.driver) {
        (Some(peer), _) => format!("ethtool -K {} gro on", shell_word(&peer.name)),
        (None, "veth") => "ip netns exec NAMESPACE ethtool -K PEER gro on".into(),
        _ => {
            let interfaces = snapshot.policy.interfaces.keys();
            let senders = interfaces.filter(|sender| egresses(snapshot, sender).contains(&name));
            senders.map(|sender| to_generic(snapshot, sender)).join("; ")
        }
    };
    refusing.contains(&device.index).then(|| (Problem, "it cannot take XDP frames".into(), fix))
}
