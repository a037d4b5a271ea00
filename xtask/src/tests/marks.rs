//! Lists the tests in a test program, with the marks that `#[needs(...)]` and `#[also_on(...)]`
//! gave them.

use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{Run, command};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// The test uses a service or a tool that the guests lack.
    HostTools,
    /// The test needs a kind of device, or a number of CPUs, that only the guests are sure to have.
    Guest,
    /// This mark and the next: the test runs in the guests whose NICs have that driver.
    VirtioNet,
    Vmxnet3,
    /// The test runs in the guest with 192 possible CPUs.
    ManyCpus,
    /// The test runs the last release's programs, which are built from git history.
    Release,
    /// The test needs Linux 6.18 or later on the host.
    Linux6_18,
    /// The test runs alone, since it saturates a CPU or measures something machine-wide.
    IdleCpus,
    /// The test mostly waits for timers, so it starts early, on extra threads.
    LittleCpu,
    /// `--compat` also runs the test on the oldest kernel, which has the strictest verifier and
    /// different tracepoints.
    AlsoOnLinux6_1,
    /// `--vm` also runs the test on arm64, which takes half a minute. Use it for what depends on
    /// the architecture: JIT output, atomics, layouts shared between the programs and the daemon,
    /// and system calls.
    AlsoOnArm64,
}

const SPELLINGS: [(&str, Mark); 11] = [
    ("needs(host_tools)", Mark::HostTools),
    ("needs(guest)", Mark::Guest),
    ("needs(virtio_net)", Mark::VirtioNet),
    ("needs(vmxnet3)", Mark::Vmxnet3),
    ("needs(many_cpus)", Mark::ManyCpus),
    ("needs(release)", Mark::Release),
    ("needs(linux_6_18)", Mark::Linux6_18),
    ("needs(idle_cpus)", Mark::IdleCpus),
    ("needs(little_cpu)", Mark::LittleCpu),
    ("also_on(linux_6_1)", Mark::AlsoOnLinux6_1),
    ("also_on(arm64)", Mark::AlsoOnArm64),
];

#[derive(Debug, PartialEq)]
pub struct Test {
    /// The name of the test program that contains the test.
    pub program: &'static str,
    pub name: String,
    pub marks: Vec<Mark>,
}

impl Test {
    /// The name that filters are matched against, for example `packets::parser::ipv4`.
    pub fn full_name(&self) -> String {
        format!("{}::{}", self.program, self.name)
    }

    pub fn has(&self, mark: Mark) -> bool {
        self.marks.contains(&mark)
    }
}

pub fn list_tests(program: &'static str, path: &Path) -> Result<Vec<Test>> {
    let listing = command(path).args(["--list", "--format=terse"]).read()?;
    let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let mut tests: Vec<_> =
        names.map(|name| Test { program, name: name.into(), marks: Vec::new() }).collect();
    let printed =
        command(path).args(["--exact", "each_mark_is_on_a_test", "--nocapture"]).read()?;
    let marks = printed.lines().filter_map(|line| line.strip_prefix("mark ")?.split_once(' '));
    for (name, spelling) in marks {
        let mark = SPELLINGS.iter().find(|(known, _)| *known == spelling).with_context(|| {
            let known = SPELLINGS.map(|(known, _)| known).join(", ");
            format!("the test {name} has #[{spelling}], which is none of {known}")
        })?;
        tests.iter_mut().filter(|test| test.name == name).for_each(|test| test.marks.push(mark.1));
    }
    Ok(tests)
}
