//! Sums up how the daemon is doing.

use xdpd_proto::v1::{Capacity, Status};

use super::listings;
use crate::engine::Snapshot;
use xdpd_policy::{Cpus, Time};

/// The status's `options`. It is part of the released JSON output, so it never changes.
const OPTIONS: &str = "ban comment filter fleet fragment_kinds holder log max_shrink overflow \
                       priority reason reserve syncookies";

/// Returns the status that follows from the policy and the host. `Daemon::status` adds the rest.
pub fn status(snapshot: &Snapshot, started_at: Time) -> Status {
    let Snapshot { state, policy, host, view, .. } = snapshot;
    let interfaces = listings::interfaces(snapshot);
    let (mut problems, mut notes) = (snapshot.redirect_problems(), Vec::new());
    problems.extend(
        snapshot.reload_error.iter().map(|why| format!("running the last good policy: {why}")),
    );
    for interface in interfaces.iter().filter(|interface| !interface.problem.is_empty()) {
        let mode = interface.settings.as_ref().and_then(|settings| settings.mode.as_deref());
        let list =
            if interface.attached && mode == Some("auto") { &mut notes } else { &mut problems };
        list.push(format!("{}: {}", interface.name, interface.problem));
    }
    for (name, pool) in &policy.pools {
        let offline = Cpus(pool.listed_cpus() - &host.online_cpus);
        if !offline.0.is_empty() {
            problems.push(format!("pool {name}: CPU {offline} is not online"));
        }
    }
    for (name, forward) in &policy.forwards {
        for device in forward.devices() {
            match host.ethernet(device) {
                Ok(found) if found.is_running => {}
                Ok(_) => problems.push(format!("forward {name}: {device} is down")),
                Err(cause) => problems.push(format!("forward {name}: {cause}")),
            }
        }
    }
    for (name, cause) in &view.tracepoints {
        notes
            .extend(cause.iter().map(|cause| format!("tracepoint {name} is not counted: {cause}")));
    }
    if view.replaced_ledger {
        notes.push("the pinned counters had another layout, so a new ledger was started".into());
    }
    let capacities = state.layers.capacities(policy).map(|capacity| Capacity {
        resource: capacity.resource.into(),
        used: capacity.used as u64,
        limit: capacity.limit as u64,
    });
    let tracepoints = view.tracepoints.iter().map(|(name, why)| (name.to_string(), why.is_none()));
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        ready: true,
        problems,
        notes,
        revision: state.revision,
        config: state.layers.file.path.display().to_string(),
        last_reload_successful: snapshot.reload_error.is_none(),
        confirm_by: state.pending.as_ref().map(|pending| pending.deadline.to_string()),
        interfaces,
        sets: listings::sets(snapshot),
        tracepoints: tracepoints.collect(),
        capacities: capacities.into(),
        started_at: started_at.to_string(),
        ledger_started_at: view.ledger.started_at.to_string(),
        tables_layout: xdpd_abi::TABLES_LAYOUT,
        ledger_layout: xdpd_abi::ledger::LAYOUT,
        options: OPTIONS.split(' ').map(String::from).collect(),
        match_fields: xdpd_abi::fields::Field::ALL.map(|field| field.key().into()).into(),
        ..Status::default()
    }
}
