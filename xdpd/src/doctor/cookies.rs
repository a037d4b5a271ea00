//! The checks of SYN cookies.

use xdpd_host::sysctls;
use xdpd_policy::DeviceName;

use super::findings::Findings;
use super::findings::Severity::{Problem, Warning};
use crate::engine::Snapshot;

pub fn check(findings: &mut Findings, snapshot: &Snapshot, interfaces: &[DeviceName]) {
    let usage = snapshot.policy.usage();
    if !usage.iter().any(|(name, used)| used.options.syncookies && interfaces.contains(name)) {
        return;
    }
    let is_off = |path| sysctls::number(path) == Some(0);
    let fault = if is_off("net/ipv4/tcp_syncookies") {
        Some(("the kernel makes no cookies, so XDP sends none", "sysctl net.ipv4.tcp_syncookies=1"))
    } else if is_off("net/netfilter/nf_conntrack_tcp_loose") {
        let message = "conntrack takes a connection that began with a cookie from XDP for invalid";
        Some((message, "sysctl net.netfilter.nf_conntrack_tcp_loose=1"))
    } else {
        None
    };
    let fault = fault.map(|(message, fix)| (Problem, message.into(), fix.into()));
    let fine = match usage.values().any(|used| used.options.syncookies && used.challenges) {
        true => {
            "XDP answers SYNs while a listener's queue is full, and challenges a flood of them for another host"
        }
        false => "XDP answers SYNs while a listener's queue is full",
    };
    findings.check("syncookies", "", fine, fault);
    let fine = "cookies offer window scaling and SACK to clients that send timestamps";
    let fault = lacking_options(snapshot).map(|(message, fix)| (Warning, message, fix.into()));
    findings.check("syncookie-options", "", fine, fault);
}

fn lacking_options(snapshot: &Snapshot) -> Option<(String, &'static str)> {
    let options = sysctls::cookie_options();
    let offer_no = |what: &str| format!("cookies offer no {what}");
    if options.has_timestamp == 0 {
        let harm = "window scaling or SACK, so a connection made in a flood has a window of 64 KiB";
        let fix = "echo net.ipv4.tcp_timestamps=2 > /etc/sysctl.d/60-xdpd-syncookies.conf && \
                   sysctl net.ipv4.tcp_timestamps=2";
        Some((offer_no(harm), fix))
    } else if options.has_sack == 0 {
        Some((offer_no("SACK"), "sysctl net.ipv4.tcp_sack=1"))
    } else if options.has_scale == 0 {
        Some((offer_no("window scaling"), "sysctl net.ipv4.tcp_window_scaling=1"))
    } else {
        let message =
            format!("{}: {}", offer_no("window scaling"), snapshot.view.cookie_problem()?);
        Some((message, "cat /sys/kernel/security/lockdown"))
    }
}
