//! Compatibility with the last release, which `cargo xtask test --compat` builds from git history,
//! and with samples of the databases that each release wrote.

mod contract;
mod samples;
mod services;
mod upgrade;

use std::path::PathBuf;

use serde_json::Value;
use xdpd_lab::{Daemon, Lab, binary};

/// A folder with an xdpd and an xdpctl. A release's folder also has its source tree, in `source`.
struct Build(PathBuf);

impl Build {
    fn current() -> Self {
        Self(binary("xdpd").with_file_name(""))
    }

    fn release() -> Self {
        Self(binary("last-release/xdpd").with_file_name(""))
    }

    /// Prepares a daemon of this build, without starting it.
    fn daemon(&self, lab: &Lab, config: &str) -> Daemon {
        let mut daemon = Daemon::new(lab, config);
        (daemon.launcher, daemon.xdpctl) = (vec![self.0.join("xdpd")], self.0.join("xdpctl"));
        daemon
    }
}

/// Replaces the running daemon with the current build. The old xdpctl stays in use.
fn upgrade(daemon: &mut Daemon) {
    daemon.stop();
    daemon.launcher = vec![binary("xdpd")];
    daemon.resume();
}

/// JSON keys whose values depend on the build, or are text for people.
const BUILD_DEPENDENT_KEYS: [&str; 11] = [
    "version",
    "program_id",
    "instructions",
    "verified_instructions",
    "tables_layout",
    "ledger_layout",
    "started_at",
    "warnings",
    "error",
    "message",
    "fix",
];

/// Describes the first part of `old` that is missing or different in `new`. Additions are allowed.
/// For the keys in [`BUILD_DEPENDENT_KEYS`] and `free`, only the value's type must stay the same.
fn incompatibility(old: &Value, new: &Value, free: &[&str]) -> Option<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().find_map(|(key, old)| {
            let Some(new) = new.get(key) else { return Some(format!("{key} is gone")) };
            let is_free = BUILD_DEPENDENT_KEYS.contains(&&**key) || free.contains(&&**key);
            let has_its_type = std::mem::discriminant(old) == std::mem::discriminant(new);
            incompatibility(old, new, free)
                .filter(|_| !is_free || !has_its_type)
                .map(|problem| format!("{key}: {problem}"))
        }),
        (Value::Array(old), Value::Array(new)) => {
            let is_kept =
                |old: &&Value| new.iter().any(|new| incompatibility(old, new, free).is_none());
            old.iter().find(|old| !is_kept(old)).map(|old| format!("{old} is not among {new:?}"))
        }
        _ => (old != new).then(|| format!("{old} became {new}")),
    }
}

#[test]
fn the_comparison_notices_what_would_break_a_script() {
    let old = serde_json::json!({ "a": [{ "b": 1 }], "version": "1" });
    for (new, is_kept) in [
        (r#"{"a": [{"b": 2}, {"b": 1, "c": 3}], "version": "2", "d": 4}"#, true),
        (r#"{"a": [{"b": 2}], "version": "1"}"#, false),
        (r#"{"a": [{"c": 1}], "version": "1"}"#, false),
        (r#"{"a": [{"b": 1}], "version": 1}"#, false),
        (r#"{"a": [{"b": 1}]}"#, false),
    ] {
        assert_eq!(
            incompatibility(&old, &serde_json::from_str(new).unwrap(), &[]).is_none(),
            is_kept,
            "{new}"
        );
    }
}
