//! Looks for what loses packets or time. Each finding comes with the command that fixes it.

mod devices;
mod kernel;
mod pools;
mod ssh;

use xdpd_proto::v1::{Diagnosis, DoctorRequest, Finding};

use crate::engine::{Engine, Handle};
use crate::error::Result;
use crate::host::Prober;
use crate::policy::DeviceName;

#[derive(Clone, Copy)]
enum Severity {
    /// Packets are lost, or go unguarded.
    Problem,
    /// Things are slower than they need be, or may come to harm.
    Warning,
}

/// What is wrong, and the command that fixes it.
type Fault = (Severity, String, String);

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    /// `fine` is what to say when there is no fault.
    fn check(&mut self, check: &str, subject: &str, fine: impl ToString, fault: Option<Fault>) {
        let (severity, message, fix) = match fault {
            Some((Severity::Problem, message, fix)) => ("problem", message, fix),
            Some((Severity::Warning, message, fix)) => ("warning", message, fix),
            None => ("ok", fine.to_string(), String::new()),
        };
        self.0.push(Finding {
            check: check.into(),
            severity: severity.into(),
            subject: subject.into(),
            message,
            fix,
        });
    }
}

/// An interface's name may hold nearly anything, and a fix gets pasted into a shell.
fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Blocks.
pub fn examine(
    engine: &Handle,
    only: Option<DeviceName>,
    request: &DoctorRequest,
) -> Result<Diagnosis> {
    let now = engine.call_blocking(Engine::fresh_snapshot)?;
    let interfaces: Vec<DeviceName> = match only.map(|name| now.interface_name(&name)) {
        Some(name) if now.policy.interfaces.contains_key(&name) => vec![name],
        Some(name) => now.host.ethernet(&name).map(|_| vec![name.clone()])?,
        None => now.policy.interfaces.keys().cloned().collect(),
    };
    let (mut findings, now, interfaces) = Prober::default().ask(move || {
        let mut findings = Findings::default();
        kernel::check(&mut findings, &now);
        devices::check(&mut findings, &now, &interfaces);
        pools::check(&mut findings, &now, &interfaces)?;
        Ok((findings, now, interfaces))
    })?;
    ssh::check(&mut findings, engine, &now, &interfaces, &request.ssh_ports)?;
    let Findings(mut findings) = findings;
    findings
        .sort_by_key(|finding| ["problem", "warning"].map(|severity| finding.severity != severity));
    Ok(Diagnosis {
        healthy: findings.iter().all(|finding| finding.severity != "problem"),
        findings,
    })
}
