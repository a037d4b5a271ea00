//! Finds where a driver's known limits break the policy on an interface in native mode.

use itertools::Itertools;
use xdpd_host::drivers::Metadata;
use xdpd_host::obstacles::{Obstacle, mtu_obstacle, striding_obstacle};
use xdpd_host::{Device, Host};
use xdpd_policy::{Action, DeviceName, Policy, Usage};

/// Returns the driver limits that lose packets or marks, or let packets skip the filter.
/// `to_generic` gives the command that switches the interface to generic mode.
pub fn of(
    policy: &Policy,
    host: &Host,
    name: &DeviceName,
    usage: &Usage<'_>,
    to_generic: impl Fn() -> Option<String>,
) -> Vec<Obstacle> {
    let Some(device) = host.device(name) else { return Vec::new() };
    let uses = |kind: fn(&Action) -> bool| usage.actions.iter().any(|action| kind(action));
    let moves_frames =
        uses(|action| matches!(action, Action::Cpu(_) | Action::Forward(_) | Action::Route));
    let in_generic_mode = |cause| Obstacle::new(cause, to_generic());
    let mut found = Vec::new();
    for port in host.with_members(device) {
        let Some(driver) = port.known_driver() else { continue };
        // Some drivers allow the MTU to be raised too far while a program is attached.
        found.extend(mtu_obstacle(port, device).map(|Obstacle { cause, cure }| {
            Obstacle::new(format!("{cause}, so larger frames skip the filter or are lost"), cure)
        }));
        let harm = "leaves each frame's first buffer empty, so cpu: and route pass it and forward: drops it";
        found.extend(striding_obstacle(port, harm).filter(|_| moves_frames));
        if !driver.redirects && (moves_frames || uses(|action| *action == Action::Xsk)) {
            found.push(in_generic_mode(format!("{} drops what {name} redirects", driver.name)));
        }
        let passes_marked =
            || policy.rules_on(name).any(|rule| rule.mark.is_some() && rule.action == Action::Pass);
        let lost = match driver.metadata {
            Metadata::None if usage.options.mark => "its marks".into(),
            Metadata::UpTo(bytes) if usage.options.mark && passes_marked() => {
                format!("the mark of a frame over {bytes} bytes")
            }
            _ => continue,
        };
        let cause = format!("in native mode on {}, {name} loses {lost}", driver.name);
        found.push(in_generic_mode(cause));
    }
    let without_queue = |egress| host.cpus_without_queue(device, egress);
    found.extend(forward_devices(policy, host, usage).filter_map(without_queue));
    found.into_iter().unique_by(|hazard| hazard.cause.clone()).collect()
}

/// Returns the devices of `forward:` actions. `route` is left out: it passes a packet to the kernel
/// if the device might not take XDP frames.
pub fn forward_devices<'a>(
    policy: &'a Policy,
    host: &'a Host,
    usage: &Usage<'_>,
) -> impl Iterator<Item = &'a Device> + use<'a> {
    let forwards = usage.actions.iter().filter(|action| matches!(action, Action::Forward(_)));
    let names = forwards.flat_map(|action| policy.egresses(action));
    names.sorted().dedup().filter_map(|name| host.device(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use xdpd_host::recorded::{combined, device, host};

    /// Returns the hazards of a policy with one rule on eth0, and a forward to eth1.
    fn hazards(rule: &str, ingress: Device, egress: Device) -> String {
        let policy = format!(
            "interfaces.eth0 = {{}}\nforwards.out.devices = ['eth1']\nrules = [{{ name = 'r', {rule} }}]"
        );
        let policy: Policy = toml::from_str(&policy).unwrap();
        let host = host([ingress, Device { name: "eth1".into(), index: 3, ..egress }]);
        let (name, usage) = policy.usage().pop_first().unwrap();
        Obstacle::list(&of(&policy, &host, name, &usage, || Some("--mode generic".into())))
    }

    #[test]
    fn each_limit_of_a_driver_is_reported_once_the_policy_meets_it() {
        let (plain, jumbo) =
            (|driver| device(driver, |_| {}), |driver| device(driver, |nic| nic.mtu = 9000));
        let (steer, mark) = ("action = 'cpu:all'", "action = 'pass', mark = 1");
        for (rule, ingress, words) in [
            (steer, jumbo("mlx5_core"), "`ethtool --set-priv-flags eth0 rx_striding_rq off`"),
            ("action = 'drop'", jumbo("mlx5_core"), ""),
            (steer, plain("mlx5_core"), ""),
            (
                "action = 'drop'",
                jumbo("gve"),
                "skip the filter or are lost (run `ip link set eth0 mtu 2032`)",
            ),
            (steer, plain("ixgbevf"), "--mode generic"),
            (mark, plain("bnxt_en"), "the mark of a frame over 256 bytes"),
            ("action = 'cpu:all', mark = 1", plain("bnxt_en"), ""),
            (mark, plain("ena"), "loses its marks"),
            (mark, plain("ice"), ""),
        ] {
            let found = hazards(rule, ingress, plain("ice"));
            assert!(
                found.contains(words) && found.is_empty() == words.is_empty(),
                "{rule}: {found}"
            );
        }
    }

    #[test]
    fn a_forward_needs_a_channel_for_each_receiving_cpu_on_some_drivers() {
        let forward = |egress, channels, cpus: [u32; 2]| {
            let ingress = device("ice", |nic| nic.setup.interrupt_cpus = cpus.into());
            let egress = device(egress, |nic| nic.setup.channels = combined(channels));
            hazards("action = 'forward:out'", ingress, egress)
        };
        for driver in ["mlx5_core", "i40e"] {
            assert_eq!(forward(driver, 8, [0, 7]), "");
            let found = forward(driver, 8, [0, 8]);
            assert!(
                found.contains("on CPU 8,") && found.contains("-L eth1 combined 9`"),
                "{found}"
            );
            assert!(forward(driver, 8, [0, 100]).contains("echo 0-7 > /proc/irq/"));
        }
        assert_eq!(forward("ixgbe", 8, [0, 8]), "");
    }
}
