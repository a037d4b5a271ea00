//! Chooses which kernel tests run where, and refuses a filter that would run none.

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::vm::guest::Guest;
use crate::vm::systemd;

/// The oldest kernel has the strictest verifier, and its tracepoints differ most from today's.
const ALWAYS_IN_A_GUEST: [&str; 5] =
    ["verifier::", "guest::", "parser::", "ledger::all_is_well", "ledger::a_cpumap_queue"];
/// Of those, the ones that a run without `--vm` has no time for.
const NOT_ROUTINE: [&str; 4] =
    ["::a_burst_is_counted", "::a_ban_outlasts_whatever", "guest::marks::", "::each_switch_alone"];

/// These spend their time waiting for a timer, and count no packets, so they run side by side.
const MOSTLY_WAITING: [&str; 11] = [
    "access::bounds::slow_clients",
    "confirm::a_wait_that_lapsed",
    "confirm::silence_undoes",
    "host::clock::",
    "host::crowdsec::",
    "host::fail2ban::",
    "host::feeds::",
    "host::fleet::outages::",
    "host::prometheus::",
    "outages::a_query_that_hangs",
    "outages::the_status_and",
];

/// What rests on the architecture: the JIT's code, atomics, the layouts that the programs share with
/// the daemon, and system calls. A test takes half a minute there, so this is a quarter of an hour.
const ON_ARM64: &[&str] = &[
    "parser::",
    "reference::",
    "verifier::all_switches",
    "verifier::common_policies",
    "limits::racing_cpus",
    "limits::bit_rates",
    "limits::a_spoofed_flood",
    "ledger::all_is_well",
    "ledger::a_cpumap_queue",
    "redirects::macs_and_tags",
    "routes::routed_packets",
    "routes::nothing_leaves_in_clear",
    "programs::what_the_filter",
    "routes::the_checksum",
    "forwarding::each_flow",
    "forwarding::tx_sends_back",
    "handover::a_consumer",
    DRIVER_TESTS,
];

/// Each module below it is named after the driver that its tests need.
const DRIVER_TESTS: &str = "guest::drivers::";
const MANY_CPUS: &str = "guest::many_cpus::";

/// Where the command line asks for tests to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// On the host, and a few on the oldest kernel.
    Routine,
    AllGuests,
    Only(Guest),
}

#[derive(Debug, Default, PartialEq)]
pub struct Selection<'a> {
    pub on_host: Vec<&'a str>,
    /// Only the guests that have something to run.
    pub in_guests: Vec<(Guest, Vec<&'a str>)>,
    /// The kernel series to try the package on.
    pub systemd: Vec<&'static str>,
}

pub fn mostly_waits(test: &str) -> bool {
    MOSTLY_WAITING.iter().any(|start| test.starts_with(start))
}

pub fn needs_releases(test: &str) -> bool {
    test.starts_with("release::")
}

/// A test run can leave a frame's first buffer short only from Linux 6.18 on, and so in no guest.
pub fn needs_linux_6_18(test: &str) -> bool {
    test.starts_with("host::short_buffers::")
}

fn can_run(guest: Guest, test: &str) -> bool {
    match (test.strip_prefix(DRIVER_TESTS), guest) {
        (Some(_), Guest::ManyCpus) => false,
        (Some(rest), _) => rest.split("::").next() == Some(guest.driver()),
        (None, _) if test.starts_with(MANY_CPUS) => guest == Guest::ManyCpus,
        (None, Guest::Vmxnet3 | Guest::ManyCpus) => false,
        (None, Guest::Arm64) if needs_releases(test) => false,
        (None, _) => !test.contains("host::"),
    }
}

impl Scope {
    fn has(self, guest: Guest) -> bool {
        match self {
            Self::Routine => guest == Guest::Oldest,
            Self::AllGuests => true,
            Self::Only(only) => guest == only,
        }
    }

    /// The parts of names that a guest is kept to, if it does not run all that it can.
    fn short_list(self, guest: Guest, is_filtered: bool) -> Option<&'static [&'static str]> {
        match (self, guest) {
            (Self::Routine, _) => Some(&ALWAYS_IN_A_GUEST),
            (Self::Only(_), _) if is_filtered => None,
            (_, Guest::Arm64) => Some(ON_ARM64),
            _ => None,
        }
    }
}

impl<'a> Selection<'a> {
    /// `tests` are the names of those that can run in this checkout.
    pub fn of(tests: &[&'a str], filters: &[String], scope: Scope) -> Result<Self> {
        let is_filtered = !filters.is_empty();
        let is_named = |test: &&str| !is_filtered || filters.iter().any(|it| test.contains(it));
        let named = || tests.iter().copied().filter(is_named);
        let mut chosen = Self::default();
        if scope == Scope::Routine || scope == Scope::AllGuests && !is_filtered {
            chosen.on_host = named().filter(|test| !test.contains("guest::")).collect();
        }
        for &guest in Guest::value_variants().iter().filter(|&&guest| scope.has(guest)) {
            let mut its: Vec<&str> = named().filter(|test| can_run(guest, test)).collect();
            if scope == Scope::Routine {
                its.retain(|test| !NOT_ROUTINE.iter().any(|part| test.contains(part)));
            }
            if let Some(parts) = scope.short_list(guest, is_filtered) {
                its.retain(|test| parts.iter().any(|part| test.contains(part)));
                let is_stale = |part: &&&str| !its.iter().any(|test| test.contains(**part));
                if let Some(part) = parts.iter().find(is_stale).filter(|_| !is_filtered) {
                    bail!("the {} guest should run {part:?}, but no test matches", guest.name());
                }
            }
            if !its.is_empty() {
                chosen.in_guests.push((guest, its));
            } else if !is_filtered {
                bail!("no test is meant for the {} guest", guest.name());
            }
            if scope != Scope::Routine
                && matches!(guest, Guest::Oldest | Guest::Newer)
                && (!is_filtered || filters.iter().any(|it| it == systemd::FILTER))
            {
                chosen.systemd.push(guest.series());
            }
        }
        filters.iter().try_for_each(|filter| chosen.check(filter, tests, scope))?;
        Ok(chosen)
    }

    fn check(&self, filter: &str, tests: &[&str], scope: Scope) -> Result<()> {
        let is_systemd = filter == systemd::FILTER;
        if self.all().any(|test| test.contains(filter)) || is_systemd && !self.systemd.is_empty() {
            return Ok(());
        }
        if !is_systemd && !tests.iter().any(|test| test.contains(filter)) {
            bail!("no kernel test that can run here has {filter:?} in its name");
        }
        let advice = match scope {
            Scope::Routine => "run only with --vm".into(),
            Scope::AllGuests => "cannot run in a guest; leave out --vm".into(),
            Scope::Only(guest) => format!("cannot run in the {} guest", guest.name()),
        };
        bail!("the tests that match {filter:?} {advice}")
    }

    pub fn all(&self) -> impl Iterator<Item = &'a str> {
        self.on_host.iter().chain(self.in_guests.iter().flat_map(|(_, tests)| tests)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::Guest::{Arm64, Newer, Oldest, Vmxnet3};
    use super::Scope::{AllGuests, Only, Routine};
    use super::*;

    const VIRTIO: &str = "guest::drivers::virtio_net::c";
    const VMXNET3: &str = "guest::drivers::vmxnet3::c";

    fn select(filters: &[&str], scope: Scope) -> Result<Selection<'static>, String> {
        let tests = ["cli::a", "verifier::b", VIRTIO, VMXNET3, "host::d", "release::e"];
        let filters: Vec<String> = filters.iter().map(ToString::to_string).collect();
        Selection::of(&tests, &filters, scope).map_err(|cause| cause.to_string())
    }

    #[test]
    fn a_filter_runs_its_tests_wherever_a_whole_run_would() {
        let each = |guests: &[Guest], test| guests.iter().map(|&it| (it, vec![test])).collect();
        for (filter, scope, on_host, in_guests) in [
            ("verifier", Routine, vec!["verifier::b"], each(&[Oldest], "verifier::b")),
            ("guest", Routine, vec![], each(&[Oldest], VIRTIO)),
            ("cli", Routine, vec!["cli::a"], vec![]),
            ("cli", AllGuests, vec![], each(&[Oldest, Newer], "cli::a")),
            ("virtio", AllGuests, vec![], each(&[Oldest, Newer, Arm64], VIRTIO)),
            ("vmxnet3", AllGuests, vec![], each(&[Vmxnet3], VMXNET3)),
        ] {
            let expected = Selection { on_host, in_guests, systemd: vec![] };
            assert_eq!(select(&[filter], scope), Ok(expected));
        }
        assert_eq!(
            select(&["systemd"], AllGuests),
            Ok(Selection { systemd: vec!["6.1", "6.12"], ..Default::default() })
        );
    }

    #[test]
    fn a_named_guest_runs_alone_and_takes_any_test_that_it_can() {
        for (filters, guest, test) in [(&[][..], Vmxnet3, VMXNET3), (&["cli"], Arm64, "cli::a")] {
            let expected = Selection { in_guests: vec![(guest, vec![test])], ..Default::default() };
            assert_eq!(select(filters, Only(guest)), Ok(expected));
        }
    }

    #[test]
    fn a_filter_that_runs_nothing_fails() {
        for (filters, scope, cause) in [
            (&["no_such_name"][..], Routine, "no_such_name"),
            (&["cli", "no_such_name"], AllGuests, "no_such_name"),
            (&["host"], AllGuests, "leave out --vm"),
            (&["systemd"], Routine, "only with --vm"),
            (&["vmxnet3"], Routine, "only with --vm"),
            (&["vmxnet3"], Only(Newer), "in the 6.12 guest"),
            (&["release"], Only(Arm64), "in the arm64 guest"),
            (&["systemd"], Only(Arm64), "in the arm64 guest"),
            (&[], Routine, "parser::"),
            (&[], Only(Arm64), "parser::"),
        ] {
            assert!(select(filters, scope).unwrap_err().contains(cause), "{filters:?}");
        }
    }
}
