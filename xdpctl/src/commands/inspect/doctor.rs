//! `xdpctl doctor`

use xdpd_proto::v1::{Diagnosis, DoctorRequest, Finding};

use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::{Output, plain_lines};
use crate::words::counted;

pub async fn run(daemon: &Address, output: Output, interface: Option<String>) -> Result {
    let request = DoctorRequest {
        interface: interface.unwrap_or_default(),
        ssh_ports: daemon.ssh_session().iter().map(|ssh| ssh.server.port().into()).collect(),
    };
    let diagnosis = daemon.connect().await?.doctor(request).await?.into_inner();
    let shown = output.show(&diagnosis, describe);
    if diagnosis.healthy { Ok(shown?) } else { Err(Failure::Answer(1)) }
}

fn describe(diagnosis: &Diagnosis) -> String {
    let findings = &diagnosis.findings;
    let width = findings.iter().map(|finding| finding.check.len()).max().unwrap_or(0);
    let mut lines = Vec::new();
    for Finding { check, severity, subject, message, fix } in findings {
        let separator = if subject.is_empty() { "" } else { ": " };
        lines.push(format!("{severity:<7}  {check:<width$}  {subject}{separator}{message}"));
        if !fix.is_empty() {
            lines.push(format!("{:<7}  {:>width$}  {fix}", "", "fix:"));
        }
    }
    let [problems, warnings] = ["problem", "warning"].map(|severity| {
        let found = findings.iter().filter(|finding| finding.severity == severity);
        counted(found.count() as u64, severity)
    });
    lines.extend([String::new(), format!("{problems}, {warnings}")]);
    plain_lines(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finding_comes_with_its_fix_and_stays_text() {
        let finding = Finding {
            check: "generic-mode".into(),
            severity: "warning".into(),
            subject: "eth0".into(),
            message: "slow\x1b[2J".into(),
            fix: "ip link set eth0 mtu 1500".into(),
        };
        let text = describe(&Diagnosis { healthy: true, findings: vec![finding] });
        let expected = [
            "warning  generic-mode  eth0: slow\\u{1b}[2J",
            "                 fix:  ip link set eth0 mtu 1500",
            "",
            "0 problems, 1 warning",
        ];
        assert_eq!(text.lines().collect::<Vec<_>>(), expected);
    }
}
