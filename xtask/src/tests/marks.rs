//! Reads from the test program which kernel tests there are, and what each is marked with.

use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{Run, command};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// It uses a service or a tool that the guests lack.
    HostTools,
    /// It uses a kind of device, or more CPUs, that only the guests are sure to have.
    Guest,
    /// It runs in the guests whose NICs have this driver.
    VirtioNet,
    Vmxnet3,
    /// It runs in the guest with 192 possible CPUs.
    ManyCpus,
    /// It runs the programs of the last release, which are built from git history.
    Release,
    /// It needs that kernel or a later one on the host.
    Linux6_18,
    /// It runs alone, since it fills a CPU on purpose or looks at something that is machine-wide.
    IdleCpus,
    /// It spends its time waiting for timers, so it starts early and takes no other test's turn.
    LittleCpu,
    /// `--compat` runs it on the oldest kernel, which has the strictest verifier and other tracepoints.
    AlsoOnLinux6_1,
    /// `--vm` runs it on arm64. That is for what rests on the architecture: the JIT's code, atomics,
    /// the layouts that the programs share with the daemon, and system calls. Each takes half a minute.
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
    /// The name of the test program that has it.
    pub program: &'static str,
    pub name: String,
    pub marks: Vec<Mark>,
}

impl Test {
    /// For example, `packets::parser::ipv4`. Filters look at this.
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
