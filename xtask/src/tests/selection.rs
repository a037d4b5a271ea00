//! Chooses which kernel tests run where, and refuses a filter that would run none.

use anyhow::{Result, bail};
use clap::ValueEnum;

use super::marks::{Mark, Test};
use crate::vm::guest::Guest;
use crate::vm::systemd;

/// Where the command line asks for tests to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// On the host. With a filter, this also includes the matching tests of `Compat`.
    Host,
    /// The tests against the last release, and those that are marked for the oldest kernel.
    Compat,
    AllGuests,
    Only(Guest),
}

#[derive(Debug, Default, PartialEq)]
pub struct Selection<'a> {
    pub on_host: Vec<&'a Test>,
    /// Only the guests that have something to run.
    pub in_guests: Vec<(Guest, Vec<&'a Test>)>,
    /// The kernel series on which to test the package under systemd.
    pub systemd: Vec<&'static str>,
}

/// Marks that restrict a test to the guests with particular hardware.
const HARDWARE: [Mark; 3] = [Mark::VirtioNet, Mark::Vmxnet3, Mark::ManyCpus];

fn can_run_on_host(test: &Test) -> bool {
    !test.has(Mark::Guest) && !HARDWARE.iter().any(|&mark| test.has(mark))
}

fn can_run_in(guest: Guest, test: &Test) -> bool {
    let is_ordinary = ![Mark::HostTools, Mark::Linux6_18, Mark::Vmxnet3, Mark::ManyCpus]
        .iter()
        .any(|&mark| test.has(mark));
    match guest {
        Guest::Vmxnet3 => test.has(Mark::Vmxnet3),
        Guest::ManyCpus => test.has(Mark::ManyCpus),
        Guest::Arm64 => is_ordinary && !test.has(Mark::Release),
        Guest::Oldest | Guest::Newer => is_ordinary,
    }
}

impl Scope {
    fn runs_on_host(self, test: &Test, is_filtered: bool) -> bool {
        match self {
            Self::Host => is_filtered || !test.has(Mark::Release),
            Self::Compat => test.has(Mark::Release),
            Self::AllGuests => !is_filtered,
            Self::Only(_) => false,
        }
    }

    fn runs_in(self, guest: Guest, test: &Test, is_filtered: bool) -> bool {
        match self {
            Self::Host if !is_filtered => false,
            Self::Host | Self::Compat => guest == Guest::Oldest && test.has(Mark::AlsoOnLinux6_1),
            Self::Only(only) if guest != only => false,
            Self::Only(_) if is_filtered => true,
            Self::Only(_) | Self::AllGuests => guest != Guest::Arm64 || test.has(Mark::AlsoOnArm64),
        }
    }

    fn boots(self, guest: Guest) -> bool {
        self == Self::AllGuests || self == Self::Only(guest)
    }
}

impl<'a> Selection<'a> {
    /// Selects from `tests`, which must hold only the tests that can run in this checkout.
    pub fn of(tests: &'a [Test], filters: &[String], scope: Scope) -> Result<Self> {
        let is_filtered = !filters.is_empty();
        let is_named = |test: &&Test| {
            !is_filtered || filters.iter().any(|filter| test.full_name().contains(filter))
        };
        let named = || tests.iter().filter(is_named);
        let on_host =
            named().filter(|test| can_run_on_host(test) && scope.runs_on_host(test, is_filtered));
        let mut chosen = Self { on_host: on_host.collect(), ..Self::default() };
        for &guest in Guest::value_variants() {
            let belongs =
                |test: &&Test| can_run_in(guest, test) && scope.runs_in(guest, test, is_filtered);
            let its_tests: Vec<_> = named().filter(belongs).collect();
            if !its_tests.is_empty() {
                chosen.in_guests.push((guest, its_tests));
            } else if !is_filtered
                && (scope.boots(guest) || (scope, guest) == (Scope::Compat, Guest::Oldest))
            {
                bail!("no test is meant for the {} guest", guest.name());
            }
            if scope.boots(guest)
                && matches!(guest, Guest::Oldest | Guest::Newer)
                && (!is_filtered || filters.iter().any(|filter| filter == systemd::FILTER))
            {
                chosen.systemd.push(guest.series());
            }
        }
        filters.iter().try_for_each(|filter| chosen.check(filter, tests, scope))?;
        Ok(chosen)
    }

    fn check(&self, filter: &str, tests: &[Test], scope: Scope) -> Result<()> {
        let is_systemd = filter == systemd::FILTER;
        let is_named = |test: &Test| test.full_name().contains(filter);
        if self.all().any(is_named) || is_systemd && !self.systemd.is_empty() {
            return Ok(());
        }
        if !is_systemd && !tests.iter().any(is_named) {
            bail!("no kernel test that can run here has {filter:?} in its name");
        }
        let advice = match scope {
            Scope::Host => "run only with --vm".into(),
            Scope::Compat => "are no part of --compat".into(),
            Scope::AllGuests => "cannot run in a guest; leave out --vm".into(),
            Scope::Only(guest) => format!("cannot run in the {} guest", guest.name()),
        };
        bail!("the tests that match {filter:?} {advice}")
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Test> {
        self.on_host.iter().chain(self.in_guests.iter().flat_map(|(_, tests)| tests)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::Guest::{Arm64, Newer, Oldest, Vmxnet3};
    use super::Scope::{AllGuests, Compat, Host, Only};
    use super::*;

    /// Formats a selection as each place with its tests, as in `host: cli verifier; 6.1: verifier`.
    fn select(filters: &[&str], scope: Scope) -> Result<String, String> {
        let tests = [
            ("cli", &[][..]),
            ("verifier", &[Mark::AlsoOnLinux6_1]),
            ("virtio", &[Mark::VirtioNet, Mark::AlsoOnLinux6_1, Mark::AlsoOnArm64]),
            ("vmxnet3", &[Mark::Vmxnet3]),
            ("nginx", &[Mark::HostTools]),
            ("upgrade", &[Mark::Release]),
        ]
        .map(|(name, marks)| Test {
            program: "kernel",
            name: name.into(),
            marks: marks.into(),
        });
        let filters: Vec<String> = filters.iter().map(ToString::to_string).collect();
        let chosen = Selection::of(&tests, &filters, scope).map_err(|cause| cause.to_string())?;
        let guests = chosen.in_guests.into_iter().map(|(guest, tests)| (guest.name(), tests));
        let places = [("host".into(), chosen.on_host)].into_iter().chain(guests);
        let places = places.filter(|(_, tests)| !tests.is_empty()).map(|(place, tests)| {
            tests.iter().fold(format!("{place}:"), |line, test| line + " " + &test.name)
        });
        let packages = chosen.systemd.iter().map(|series| format!("systemd {series}"));
        Ok(places.chain(packages).collect::<Vec<_>>().join("; "))
    }

    #[test]
    fn the_plain_run_stays_on_the_host_and_compat_has_the_rest() {
        assert_eq!(select(&[], Host).unwrap(), "host: cli verifier nginx");
        assert_eq!(select(&[], Compat).unwrap(), "host: upgrade; 6.1: verifier virtio");
    }

    #[test]
    fn a_filter_runs_its_tests_wherever_a_whole_run_would() {
        for (filter, scope, expected) in [
            ("verifier", Host, "host: verifier; 6.1: verifier"),
            ("virtio", Host, "6.1: virtio"),
            ("upgrade", Host, "host: upgrade"),
            ("cli", Host, "host: cli"),
            ("cli", AllGuests, "6.1: cli; 6.12: cli"),
            ("virtio", AllGuests, "6.1: virtio; 6.12: virtio; arm64: virtio"),
            ("vmxnet3", AllGuests, "vmxnet3: vmxnet3"),
            ("systemd", AllGuests, "systemd 6.1; systemd 6.12"),
        ] {
            assert_eq!(select(&[filter], scope).unwrap(), expected);
        }
    }

    #[test]
    fn a_named_guest_runs_alone_and_takes_any_test_that_it_can() {
        assert_eq!(select(&[], Only(Vmxnet3)).unwrap(), "vmxnet3: vmxnet3");
        assert_eq!(select(&["cli"], Only(Arm64)).unwrap(), "arm64: cli");
        assert_eq!(select(&["cli"], Only(Oldest)).unwrap(), "6.1: cli");
    }

    #[test]
    fn a_filter_that_runs_nothing_fails() {
        for (filters, scope, cause) in [
            (&["no_such_name"][..], Host, "no_such_name"),
            (&["cli", "no_such_name"], AllGuests, "no_such_name"),
            (&["nginx"], AllGuests, "leave out --vm"),
            (&["systemd"], Host, "only with --vm"),
            (&["vmxnet3"], Host, "only with --vm"),
            (&["cli"], Compat, "no part of --compat"),
            (&["vmxnet3"], Only(Newer), "in the 6.12 guest"),
            (&["upgrade"], Only(Arm64), "in the arm64 guest"),
            (&["systemd"], Only(Arm64), "in the arm64 guest"),
            (&[], AllGuests, "no test is meant for the many-cpus guest"),
        ] {
            assert!(select(filters, scope).unwrap_err().contains(cause), "{filters:?}");
        }
    }
}
