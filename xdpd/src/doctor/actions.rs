//! The checks of routes, marks and other programs.

use std::time::Duration;

use itertools::Itertools;
use xdpd_dataplane::sum;
use xdpd_host::ipsec;
use xdpd_policy::error::{Context, Result, shell_word};
use xdpd_policy::{Action, DeviceName};

use super::devices::to_generic;
use super::findings::Findings;
use super::findings::Severity::{Problem, Warning};
use crate::engine::Snapshot;

/// More than enough time for a marked packet to get from XDP to TC.
const IN_FLIGHT: Duration = Duration::from_millis(50);

pub fn check(
    findings: &mut Findings,
    snapshot: &Snapshot,
    interfaces: &[DeviceName],
) -> Result<()> {
    let mut usage = snapshot.policy.usage();
    usage.retain(|name, _| interfaces.contains(name) && snapshot.view.attached.contains_key(*name));
    for (name, _) in usage.iter().filter(|(_, used)| used.actions.contains(&Action::Route)) {
        routes(findings, snapshot, name);
    }
    let marking = usage.iter().filter(|(_, used)| used.options.mark).map(|(name, _)| *name);
    marks(findings, snapshot, marking.collect()).context("cannot read the counters")?;
    for action in usage.values().flat_map(|used| &used.actions).unique() {
        let Action::Program(name) = action else { continue };
        let pin = shell_word(&snapshot.view.pin_of_program(name).to_string_lossy());
        let fix = format!("rm -rf {pin} && bpftool prog load OBJECT {pin} && chown xdpd {pin}");
        let fault = snapshot.view.absent_programs.get(name).map(|why| (Problem, why.clone(), fix));
        findings.check("program", &format!("program {name}"), "it can be called", fault);
    }
    Ok(())
}

fn routes(findings: &mut Findings, snapshot: &Snapshot, name: &DeviceName) {
    let Snapshot { policy, host, view, .. } = snapshot;
    let devices = policy.interfaces.keys().filter_map(|name| host.device(name));
    let is_native = view.attached.get(name).is_some_and(|link| !link.generic);
    let slow =
        devices.filter(|device| is_native && device.is_running && !host.is_route_egress(device));
    let slow = slow.map(|device| &device.name).join(", ");
    let fault = match (&view.route_problem, ipsec::policy_count().unwrap_or(0)) {
        (Some(why), _) => Some((
            format!("the kernel forwards everything: {why}"),
            "cat /sys/kernel/security/lockdown".into(),
        )),
        (None, 1..) => Some((
            "the kernel forwards everything while it has IPsec policies".into(),
            "ip xfrm policy list".into(),
        )),
        (None, 0) => (!slow.is_empty()).then(|| {
            let message =
                format!("the kernel forwards what leaves by {slow}, which may not take XDP frames");
            (message, to_generic(snapshot, name))
        }),
    };
    let fault = fault.map(|(message, fix)| (Warning, message, fix));
    findings.check("route", name, "XDP forwards", fault);
}

fn marks(
    findings: &mut Findings,
    snapshot: &Snapshot,
    marking: Vec<&DeviceName>,
) -> std::io::Result<()> {
    let ledger = &snapshot.view.ledger;
    let read = |name: &DeviceName| {
        ledger.marks.get_all(snapshot.view.placement.device_slots[name]).map(sum)
    };
    let before: Vec<_> = marking.iter().map(|name| read(name)).try_collect()?;
    if before.iter().any(|marks| marks.set > marks.delivered) {
        std::thread::sleep(IN_FLIGHT);
    }
    for (name, before) in marking.into_iter().zip(before) {
        // A packet that is dropped at a full cpumap queue does not count as a lost mark.
        let steers = snapshot.policy.rules_on(name).any(|rule| rule.needs_native_mode());
        let mut explained = read(name)?.delivered;
        for &cpu in ledger.possible_cpus.iter().filter(|_| steers) {
            explained += sum(ledger.offers.get_all(cpu)?).counts.dropped;
        }
        let fault = before.set.checked_sub(explained).filter(|&lost| lost > 0).map(|lost| {
            let message = format!("{lost} marks were set and never reached the stack");
            (Warning, message, to_generic(snapshot, name))
        });
        findings.check("marks", name, "every mark has reached the stack", fault);
    }
    Ok(())
}
