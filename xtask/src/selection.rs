//! Chooses which kernel tests run where, and refuses a filter that would run none.

use anyhow::{Result, bail};

use crate::vm::systemd;

/// The oldest kernel has the strictest verifier, and its tracepoints differ most from today's.
const ALWAYS_IN_A_GUEST: [&str; 5] =
    ["verifier::", "guest::", "parser::", "ledger::all_is_well", "ledger::a_cpumap_queue"];

#[derive(Debug, Default, PartialEq)]
pub struct Selection<'a> {
    pub on_host: Vec<&'a str>,
    pub in_guests: Vec<&'a str>,
    pub systemd: bool,
}

pub fn needs_releases(test: &str) -> bool {
    test.starts_with("release::")
}

impl<'a> Selection<'a> {
    /// `tests` are the names of those that can run in this checkout.
    pub fn of(tests: &[&'a str], filters: &[String], vm: bool) -> Result<Self> {
        let mut chosen = Self {
            systemd: vm && (filters.is_empty() || filters.iter().any(|it| it == systemd::FILTER)),
            ..Self::default()
        };
        let is_named =
            |test: &&&str| filters.is_empty() || filters.iter().any(|it| test.contains(it));
        for &test in tests.iter().filter(is_named) {
            if !test.contains("guest::") && (filters.is_empty() || !vm) {
                chosen.on_host.push(test);
            }
            let is_routine = ALWAYS_IN_A_GUEST.iter().any(|part| test.contains(part));
            if !test.contains("host::") && (vm || is_routine) {
                chosen.in_guests.push(test);
            }
        }
        let built_in = ALWAYS_IN_A_GUEST.into_iter().filter(|_| filters.is_empty());
        for filter in filters.iter().map(String::as_str).chain(built_in) {
            let runs = chosen.all().any(|test| test.contains(filter));
            match filter {
                _ if runs => {}
                systemd::FILTER if vm => {}
                systemd::FILTER => bail!("the systemd guest runs only with --vm"),
                _ if tests.iter().any(|test| test.contains(filter)) => {
                    bail!("the tests that match {filter:?} cannot run in a guest; leave out --vm")
                }
                _ => bail!("no kernel test that can run here has {filter:?} in its name"),
            }
        }
        Ok(chosen)
    }

    pub fn all(&self) -> impl Iterator<Item = &'a str> {
        self.on_host.iter().chain(&self.in_guests).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(filters: &[&str], vm: bool) -> Result<Selection<'static>, String> {
        let tests = ["sets::a", "verifier::b", "guest::c", "host::d"];
        let filters: Vec<String> = filters.iter().map(ToString::to_string).collect();
        Selection::of(&tests, &filters, vm).map_err(|cause| cause.to_string())
    }

    #[test]
    fn a_filter_runs_its_tests_wherever_a_whole_run_would() {
        for (filter, vm, on_host, in_guests) in [
            ("verifier", false, vec!["verifier::b"], vec!["verifier::b"]),
            ("guest", false, vec![], vec!["guest::c"]),
            ("sets", false, vec!["sets::a"], vec![]),
            ("sets", true, vec![], vec!["sets::a"]),
        ] {
            assert_eq!(select(&[filter], vm), Ok(Selection { on_host, in_guests, systemd: false }));
        }
        assert_eq!(
            select(&["systemd"], true),
            Ok(Selection { systemd: true, ..Default::default() })
        );
    }

    #[test]
    fn a_filter_that_runs_nothing_fails() {
        for (filters, vm, cause) in [
            (&["no_such_name"][..], false, "no_such_name"),
            (&["sets", "no_such_name"], true, "no_such_name"),
            (&["host"], true, "leave out --vm"),
            (&["systemd"], false, "only with --vm"),
            (&[], false, "parser::"),
        ] {
            assert!(select(filters, vm).unwrap_err().contains(cause), "{filters:?}");
        }
    }
}
