//! Three daemons and a three-member cluster of Debian's etcd.

mod faults;
mod outages;
mod sharing;

use xdpd_lab::eventually;
use xdpd_lab::fleet::Host;

use crate::support::probe::problems;

#[track_caller]
fn all_drop_only(hosts: &[Host], dropped: &[&str], passed: &[&str]) {
    for host in hosts {
        eventually(
            &format!("host {} drops {dropped:?} and not {passed:?}", host.peer.number),
            || {
                dropped.iter().all(|source| host.drops(source))
                    && !passed.iter().any(|source| host.drops(source))
            },
        );
    }
}

#[track_caller]
fn all_report(hosts: &[Host], problem: &str) {
    let reports_problem = |host: &Host| match problems(host) {
        found if problem.is_empty() => found.is_empty() && host.is_connected(),
        found => found.contains(problem),
    };
    eventually(&format!("all report {problem:?}"), || hosts.iter().all(reports_problem));
}
