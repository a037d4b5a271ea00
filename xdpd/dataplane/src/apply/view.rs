//! A snapshot of the dataplane for other threads, which read it without waiting for the engine.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use xdpd_abi::ledger::Bulks;
use xdpd_compile::Placement;
use xdpd_lists::Prefix;
use xdpd_policy::error::Result;
use xdpd_policy::{DeviceName, Name, Rule};

use crate::attach::{Link, Role};
use crate::load::kernel::Kernel;
use crate::load::queues;
use crate::load::tracepoints::Tracepoints;
use crate::maps::pins;
use crate::observe::Observer;
use crate::resources::buckets;
use crate::resources::ledger::Ledger;
use crate::resources::reports::Reports;
use crate::resources::sampler::Sampler;
use crate::resources::sources::Sources;
use crate::routes::return_paths::ReturnPaths;
use crate::sys::bpf;
use xdpd_host::Fallback;

pub struct View {
    pub ledger: Arc<Ledger>,
    pub observer: Arc<Observer>,
    pub placement: Arc<Placement>,
    pub attached: BTreeMap<DeviceName, Attached>,
    pub unattached: BTreeMap<DeviceName, String>,
    /// Every device that has counters, with its slot.
    pub devices: BTreeMap<String, u32>,
    pub tracepoints: Tracepoints,
    /// Whether this daemon found counters of another layout, and so started from zero.
    pub replaced_ledger: bool,
    pub problems: Vec<String>,
    /// The programs of `program:NAME` that cannot be called, each with the cause.
    pub absent_programs: BTreeMap<Name, String>,
    /// Why `route` cannot read the IPsec policies, and so passes every packet to the kernel.
    pub route_problem: Option<String>,
    /// Whether the policy has a `route` action, which needs [`crate::follow_route_summary`].
    pub has_routes: bool,
    /// `Some` while the policy uses SYN cookies.
    pub return_paths: Option<Arc<ReturnPaths>>,
    /// `Some` while the guard or a rule needs to know sources.
    pub sources: Option<Arc<Sources>>,
    /// Each CPU's queue counters at the time the policy was last replaced.
    pub queues_before: Arc<BTreeMap<u32, Bulks>>,
    pub(crate) kernel: Arc<Kernel>,
}

impl View {
    /// Refills these sources' token buckets. `limit` is an index into the rule's limits.
    pub fn refill(&self, rule: &Rule, limit: usize, sources: &[Prefix]) -> Result<()> {
        let identity = xdpd_compile::limit_record(rule, limit).identity;
        buckets::refill(&self.kernel.pins, self.kernel.secret, identity, sources)
    }

    pub fn pin_of_program(&self, name: &Name) -> PathBuf {
        self.kernel.pin_of_program(name)
    }

    /// The tracepoint programs that track queue depths, if they are attached.
    pub fn queue_programs(&self) -> impl Iterator<Item = (&'static str, OwnedFd)> {
        queues::PROGRAMS.into_iter().filter_map(|(name, _)| {
            let pin = pins::with_suffix(&self.kernel.pins.queues().join(name), "program");
            Some((name, bpf::open_pin(&pin).ok()?))
        })
    }

    /// The cell is empty until a policy first logs, bans or replies.
    pub fn reports(&self) -> Arc<OnceLock<Reports>> {
        self.kernel.reports.clone()
    }

    /// Where the known sources are kept across reboots.
    pub fn sources_file(&self) -> &Path {
        &self.kernel.sources_file
    }

    pub fn sampler(&self) -> Arc<Sampler> {
        self.kernel.sampler.clone()
    }

    /// The error, if SYN cookies cannot read a listening socket's window scale.
    pub fn cookie_problem(&self) -> Option<&str> {
        self.kernel.listener.get()?.as_ref().err().map(|cause| &*cause.message)
    }
}

#[derive(Clone)]
pub struct Attached {
    pub generic: bool,
    pub program_id: u32,
    /// The entry program. The kernel's run time for it includes the programs that it tail-calls.
    pub entry: Arc<OwnedFd>,
    /// `None` while the link still runs an earlier daemon's programs.
    pub programs: Option<ProgramFacts>,
    pub fallback: Option<Fallback>,
}

#[derive(Clone, Copy)]
pub struct ProgramFacts {
    pub is_compiled: bool,
    /// The size of `xdpd_plain`, the program for plain TCP and UDP.
    pub instructions: u32,
    /// The largest number of instructions that the verifier processed for any of the programs.
    pub verified_instructions: u32,
}

impl Attached {
    pub(crate) fn of(link: &Link) -> Option<Self> {
        let programs = match &link.role {
            Role::PassThrough => return None,
            Role::Inherited => None,
            Role::Filter(stages) => Some(ProgramFacts {
                is_compiled: stages.plain.is_compiled,
                instructions: stages.plain.instructions,
                verified_instructions: stages.verified_instructions(),
            }),
        };
        Some(Self {
            generic: link.generic,
            program_id: link.entry.id,
            entry: link.entry.fd.clone(),
            programs,
            fallback: link.fallback.clone(),
        })
    }
}
