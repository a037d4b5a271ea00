//! What the checks have found.

use xdpd_proto::v1::Finding;

#[derive(Clone, Copy)]
pub enum Severity {
    /// Packets are lost, or are not filtered.
    Problem,
    /// Something is slower than it could be, or may cause harm later.
    Warning,
}

/// What is wrong, and the command that fixes it.
pub type Fault = (Severity, String, String);

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    /// Records the result of one check. `fine` is the message if there is no fault.
    pub fn check(&mut self, check: &str, subject: &str, fine: impl ToString, fault: Option<Fault>) {
        let (severity, message, fix) = match fault {
            Some((Severity::Problem, message, fix)) => ("problem", message, fix),
            Some((Severity::Warning, message, fix)) => ("warning", message, fix),
            None => ("ok", fine.to_string(), String::new()),
        };
        let [check, severity, subject] = [check, severity, subject].map(String::from);
        self.0.push(Finding { check, severity, subject, message, fix });
    }
}
