//! The checks of the host as a whole.

use std::fs;
use std::path::Path;

use itertools::Itertools;
use xdpd_host::{capabilities, preemption};
use xdpd_policy::error::shell_word;

use super::findings::Findings;
use super::findings::Severity::{Problem, Warning};
use crate::engine::Snapshot;

/// The command that installs a newer kernel, keyed by a word of os-release's `ID` or `ID_LIKE`.
const NEW_KERNELS: [(&str, &str); 5] = [
    ("ubuntu", "apt-get install linux-generic"),
    ("debian", "apt-get install linux-image-$(dpkg --print-architecture)"),
    ("fedora", "dnf upgrade kernel"),
    ("suse", "zypper update kernel-default"),
    ("arch", "pacman -Syu linux"),
];

fn new_kernel(os_release: &str) -> String {
    let lines = os_release.lines();
    let ids = lines.filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
    let words = ids.flat_map(|id| id.split([' ', '"'])).collect_vec();
    let known = NEW_KERNELS.iter().find(|(id, _)| words.contains(id));
    format!("{} && reboot", known.map_or("INSTALL_A_NEWER_KERNEL", |row| row.1))
}

pub fn check(findings: &mut Findings, snapshot: &Snapshot) {
    let read =
        |path| fs::read_to_string(path).map(|text| text.trim().to_owned()).unwrap_or_default();
    let release = read("/proc/sys/kernel/osrelease");
    let new_kernel = new_kernel(&read("/etc/os-release"));
    // Probe for the newest feature that xdpd needs. Backports make the version unreliable.
    let fault = xdpd_dataplane::lacks_multi_buffer_xdp()
        .then(|| (Problem, format!("Linux {release} has no multi-buffer XDP"), new_kernel.clone()));
    findings.check("kernel", "", format!("Linux {release} has multi-buffer XDP"), fault);

    let fault = preemption::require_exclusive_cpus().err().map(|cause| {
        (Problem, cause.message, "INSTALL_A_KERNEL_WITHOUT_PREEMPT_RT && reboot".into())
    });
    findings.check("preemption", "", "programs on one CPU cannot interrupt each other", fault);

    let fault = (!Path::new("/sys/kernel/btf/vmlinux").exists()).then(|| {
        let message = "the kernel has no BTF, so losses after a redirect go uncounted";
        (Problem, message.into(), new_kernel.clone())
    });
    findings.check("btf", "", "the kernel describes its types", fault);

    let missing = snapshot.view.tracepoints.iter().filter(|(_, why)| why.is_some());
    let missing = missing.map(|(name, _)| name).join(", ");
    let fault = (!missing.is_empty())
        .then(|| (Warning, format!("not counted: {missing}"), new_kernel.clone()));
    findings.check("tracepoints", "", "all are counted", fault);

    // The sysctl exists only in the initial network namespace, so ask the programs too.
    let mut programs = snapshot.view.attached.values().filter_map(|link| link.programs);
    let is_interpreted = read("/proc/sys/net/core/bpf_jit_enable") == "0"
        || programs.any(|program| !program.is_compiled);
    let fix = "sysctl net.core.bpf_jit_enable=1 && systemctl restart xdpd";
    let fault = is_interpreted
        .then(|| (Problem, "programs are interpreted, many times slower".into(), fix.into()));
    findings.check("jit", "", "programs are compiled", fault);

    let fault = (!snapshot.view.ledger.is_pinned()).then(|| {
        let message = "the pins are gone, so stopping xdpd would take the policy down";
        let fix =
            "mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf; systemctl restart xdpd";
        (Problem, message.into(), fix.into())
    });
    findings.check("bpffs", "", "links and maps are pinned", fault);

    let fix = "systemctl edit xdpd";
    let fault = capabilities::require().err().map(|why| (Problem, why.message, fix.into()));
    findings.check("capabilities", "", "xdpd has the three that it needs", fault);

    let path = shell_word(&snapshot.state.layers.file.path.display().to_string());
    let fix = format!("$EDITOR {path} && xdpctl reload --confirm 60s");
    let fault = snapshot.reload_error.clone().map(|why| (Problem, why, fix));
    findings.check("config", "", "the file is in force", fault);
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_new_kernel_comes_from_the_distributions_own_tool() {
        for (os_release, tool) in [
            ("ID=debian", "apt-get install linux-image-"),
            ("ID=ubuntu\nID_LIKE=debian", "apt-get install linux-generic"),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"", "dnf "),
            ("ID=\"opensuse-leap\"\nID_LIKE=\"suse opensuse\"", "zypper "),
            ("NAME=debian\nID=alpine", "INSTALL_"),
        ] {
            assert!(super::new_kernel(os_release).starts_with(tool), "{os_release}");
        }
    }
}
