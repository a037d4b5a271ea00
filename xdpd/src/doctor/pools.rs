//! The checks of the CPU pools that the interfaces redirect to.

use std::collections::BTreeSet;

use itertools::Itertools;
use xdpd_abi::ledger::Bulks;
use xdpd_dataplane::sum;
use xdpd_host::Device;
use xdpd_host::ethtool;
use xdpd_host::topology::{Topology, best_cpus};
use xdpd_policy::error::{Context, Result, shell_word};
use xdpd_policy::{Action, Cpus, DeviceName, Name, Pool};

use super::findings::Severity::{Problem, Warning};
use super::findings::{Fault, Findings};
use crate::engine::Snapshot;

/// With fewer packets, the average bulk size means little and small bulks cost nothing.
const ENOUGH_PACKETS: u64 = 1000;
const POOR_BULK: f64 = 1.5;

pub fn check(
    findings: &mut Findings,
    snapshot: &Snapshot,
    interfaces: &[DeviceName],
) -> Result<()> {
    for (name, pool) in &snapshot.policy.pools {
        let sends_here = |interface: &&DeviceName| {
            snapshot.policy.actions_on(interface).contains(&Action::Cpu(name.clone()))
        };
        let feeding = interfaces.iter().filter(sends_here).collect_vec();
        let Some(first) = feeding.first() else { continue };
        let devices = feeding.iter().filter_map(|name| snapshot.host.device(name));
        let ports = devices.flat_map(|device| snapshot.host.with_members(device)).collect_vec();
        let cpus: BTreeSet<u32> = snapshot.view.placement.pools[name].iter().copied().collect();
        let subject = format!("pool {name}");
        check_placement(findings, snapshot, (name, pool), &cpus, &ports);
        let fault = ports.iter().find_map(|port| ring(pool, port));
        findings.check("rx-ring", &subject, "pages can be recycled", fault);

        let offers = cpus.iter().map(|&cpu| snapshot.view.ledger.offered_to(cpu));
        let ever =
            sum(offers.collect::<std::io::Result<Vec<_>>>().context("cannot read the counters")?);
        let before =
            sum(cpus.iter().filter_map(|cpu| snapshot.view.queues_before.get(cpu).copied()));
        let since = |count: fn(&Bulks) -> u64| count(&ever).saturating_sub(count(&before));
        let fix = match pool.queue_size() * 2 {
            size @ ..=16_384 => format!("xdpctl pool set {name} --queue-size {}", size.max(2048)),
            _ => format!("xdpctl pool set {name} --cpus auto --balance adaptive"),
        };
        let fault = match (since(|bulks| bulks.dropped), ever.dropped) {
            (_, 0) => None,
            (0, earlier) => {
                let message = format!("full queues lost {earlier} packets before the last change");
                Some((Warning, message, fix))
            }
            (lately, _) => Some((Problem, format!("full queues have lost {lately} packets"), fix)),
        };
        findings.check("queue-overflow", &subject, "no queue has overflowed", fault);

        let packets = since(|bulks| bulks.accepted + bulks.dropped);
        let average = packets as f64 / since(|counts| counts.bulks).max(1) as f64;
        let fault = (packets >= ENOUGH_PACKETS && average < POOR_BULK).then(|| {
            let fix = format!("xdpctl attach {} --batching 50us", shell_word(first));
            let message =
                format!("bulks average {average:.2} packets of 8, so each pays for a wake-up");
            (Warning, message, fix)
        });
        let fine = format!("{packets} packets in bulks of {average:.2}");
        findings.check("bulk-size", &subject, fine, fault);
    }
    Ok(())
}

fn check_placement(
    findings: &mut Findings,
    snapshot: &Snapshot,
    (name, pool): (&Name, &Pool),
    cpus: &BTreeSet<u32>,
    ports: &[&Device],
) {
    let topology = |port: &&Device| port.sysfs_dir().map(Topology::of).unwrap_or_default();
    let nics = ports.iter().map(topology).collect_vec();
    let best = best_cpus(&nics, &snapshot.host.online_cpus);
    let subject = format!("pool {name}");
    let fix = format!("xdpctl pool set {name} --cpus {}", Cpus(best.clone()));
    let mut check = |check, fine, culprits: BTreeSet<u32>, harm: &str| {
        let fault = (!culprits.is_empty())
            .then(|| (Warning, format!("CPU {} {harm}", Cpus(culprits)), fix.clone()));
        findings.check(check, &subject, fine, fault);
    };
    check("offline-cpus", "its CPUs are online", pool.listed_cpus() - cpus, "is not online");

    let serving: BTreeSet<u32> = nics.iter().flat_map(|nic| &nic.interrupt_cpus).copied().collect();
    let shared = if best.is_disjoint(&serving) { cpus & &serving } else { BTreeSet::new() };
    let harm = "also serves the NIC's interrupts";
    check("interrupt-cpus", "no better CPUs are free of interrupts", shared, harm);

    let local: BTreeSet<u32> = nics.iter().flat_map(|nic| &nic.local_cpus).copied().collect();
    let remote = if local.is_empty() { BTreeSet::new() } else { cpus - &local };
    check("numa", "its CPUs are local to the NIC", remote, "is on another NUMA node than the NIC");
}

/// Checks the RX ring's size. A driver can reuse a page only if it is freed before the ring wraps.
fn ring(pool: &Pool, port: &Device) -> Option<Fault> {
    let (size, max) = ethtool::receive_ring(&port.name).ok()?;
    let wanted = pool.queue_size().next_power_of_two().min(max);
    (size < wanted).then(|| {
        let (name, queue) = (&port.name, pool.queue_size());
        let message =
            format!("the RX ring of {name} has {size} entries, and a queue holds {queue}");
        (Warning, message, format!("ethtool -G {} rx {wanted}", shell_word(name)))
    })
}
