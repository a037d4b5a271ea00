//! What the checks have found.

use xdpd_proto::v1::Finding;

#[derive(Clone, Copy)]
pub enum Severity {
    /// Packets are lost, or go unguarded.
    Problem,
    /// Things are slower than they need be, or may come to harm.
    Warning,
}

/// What is wrong, and the command that fixes it.
pub type Fault = (Severity, String, String);

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    /// `fine` is what to say when there is no fault.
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
