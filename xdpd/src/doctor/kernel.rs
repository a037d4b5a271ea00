//! The checks of the host as a whole.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use super::findings::Severity::{Problem, Warning};
use super::findings::{Findings, shell_word};
use crate::engine::Snapshot;
use crate::host::capabilities;

const NEW_KERNEL: &str = "apt-get install linux-image-$(dpkg --print-architecture) && reboot";

pub fn check(findings: &mut Findings, now: &Snapshot) {
    let read =
        |path| fs::read_to_string(path).map(|text| text.trim().to_owned()).unwrap_or_default();
    let release = read("/proc/sys/kernel/osrelease");
    let version =
        release.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse::<u32>().ok());
    let is_old = version.take(2).lt([6, 1]);
    let fault =
        is_old.then(|| (Problem, format!("Linux {release} is older than 6.1"), NEW_KERNEL.into()));
    findings.check("kernel", "", format!("Linux {release}"), fault);

    let fault = (!Path::new("/sys/kernel/btf/vmlinux").exists()).then(|| {
        (
            Problem,
            "the kernel has no BTF, so losses after a redirect go uncounted".into(),
            NEW_KERNEL.into(),
        )
    });
    findings.check("btf", "", "the kernel describes its types", fault);

    let missing =
        now.view.tracepoints.iter().filter(|(_, why)| why.is_some()).map(|it| it.0).join(", ");
    let fault = (!missing.is_empty())
        .then(|| (Warning, format!("not counted: {missing}"), NEW_KERNEL.into()));
    findings.check("tracepoints", "", "all are counted", fault);

    // The setting is there only in the first network namespace; the programs tell in any.
    let mut programs = now.view.attached.values().filter_map(|link| link.programs);
    let is_interpreted =
        read("/proc/sys/net/core/bpf_jit_enable") == "0" || programs.any(|it| !it.is_compiled);
    let fix = "sysctl net.core.bpf_jit_enable=1 && systemctl restart xdpd";
    let fault = is_interpreted
        .then(|| (Problem, "programs are interpreted, many times slower".into(), fix.into()));
    findings.check("jit", "", "programs are compiled", fault);

    let fault = (!now.view.ledger.is_pinned()).then(|| {
        let message = "the pins are gone, so stopping xdpd would take the policy down";
        (
            Problem,
            message.into(),
            "mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf; systemctl restart xdpd"
                .into(),
        )
    });
    findings.check("bpffs", "", "links and maps are pinned", fault);

    let fault = capabilities::require()
        .err()
        .map(|why| (Problem, why.message, "systemctl edit xdpd".into()));
    findings.check("capabilities", "", "xdpd has the three that it needs", fault);

    let path = shell_word(&now.state.layers.file.path.display().to_string());
    let fix = format!("$EDITOR {path} && xdpctl reload --confirm 60s");
    findings.check(
        "config",
        "",
        "the file is in force",
        now.reload_error.clone().map(|why| (Problem, why, fix)),
    );
}
