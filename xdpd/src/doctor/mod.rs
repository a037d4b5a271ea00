//! `xdpctl doctor`: finds what loses packets or costs time, and gives the command that fixes it.

mod actions;
mod cookies;
mod devices;
mod findings;
mod kernel;
mod pools;
mod ssh;

use xdpd_host::Prober;
use xdpd_policy::DeviceName;
use xdpd_policy::error::Result;
use xdpd_proto::v1::{Diagnosis, DoctorRequest};

use crate::engine::Handle;
use findings::Findings;

/// Runs every check, on one interface or on all of the policy's. Blocks.
pub fn examine(
    engine: &Handle,
    only: Option<DeviceName>,
    request: &DoctorRequest,
) -> Result<Diagnosis> {
    let snapshot = engine.fresh_snapshot()?;
    let interfaces: Vec<DeviceName> = match only.map(|name| snapshot.interface_name(&name)) {
        Some(name) if snapshot.policy.interfaces.contains_key(&name) => vec![name],
        Some(name) => snapshot.host.ethernet(&name).map(|_| vec![name.clone()])?,
        None => snapshot.policy.interfaces.keys().cloned().collect(),
    };
    let (mut findings, snapshot, interfaces) = Prober::default().ask(move || {
        let mut findings = Findings::default();
        kernel::check(&mut findings, &snapshot);
        devices::check(&mut findings, &snapshot, &interfaces);
        actions::check(&mut findings, &snapshot, &interfaces)?;
        cookies::check(&mut findings, &snapshot, &interfaces);
        pools::check(&mut findings, &snapshot, &interfaces)?;
        Ok((findings, snapshot, interfaces))
    })?;
    ssh::check(&mut findings, engine, &snapshot, &interfaces, &request.ssh_ports)?;
    let Findings(mut findings) = findings;
    findings.sort_by_key(|found| ["problem", "warning"].map(|severity| found.severity != severity));
    let healthy = findings.iter().all(|finding| finding.severity != "problem");
    Ok(Diagnosis { healthy, findings })
}
