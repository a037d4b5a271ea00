//! Specialises the embedded object and loads its programs.

use std::sync::Arc;

use aya::programs::{ProgramError, ProgramFd, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use parking_lot::Mutex;
use xdpd_abi::maps::{self, Home};
use xdpd_abi::settings::Settings;
use xdpd_policy::error::{Context, Error, Result, error, with_sources};

use super::patch::{self, Patcher};
use crate::maps::bindings::{Bindings, Bound};
use crate::maps::pins::{self, PinDir};
use crate::sys::bpf;

#[derive(Clone)]
pub struct Program {
    pub fd: Arc<ProgramFd>,
    pub id: u32,
    pub is_compiled: bool,
    pub instructions: u32,
    pub verified_instructions: u32,
}

/// Shared between threads.
pub struct Loader {
    /// Reused for every load, because creating an `EbpfLoader` reads all of the kernel's BTF.
    aya: Mutex<EbpfLoader<'static>>,
    pins: PinDir,
    patcher: Patcher,
}

impl Loader {
    pub fn new(pins: &PinDir) -> Result<Self> {
        let mut aya = EbpfLoader::new();
        aya.btf(None);
        Ok(Self { aya: Mutex::new(aya), pins: pins.clone(), patcher: Patcher::read()? })
    }

    /// Patches the settings into the object and binds its maps. Does not load any program yet.
    pub fn object(&self, settings: &Settings, bindings: &Bindings) -> Result<Ebpf> {
        let object = self.patcher.patch(settings, |spec| bindings.is_unbound(spec));
        let mut aya = self.aya.lock();
        // Aya can be given an existing map only as a pin, so each one is pinned in `staging/` for a
        // moment. For a path with no pin, Aya creates a new map, which serves as the placeholder.
        let staging = self.pins.staging();
        pins::remove(&staging)?;
        pins::make_dir(&staging)?;
        let mut stage = |spec: &maps::Spec<()>| {
            let staged = staging.join(spec.name.to_lowercase());
            let path = match (bindings.get(spec), spec.home) {
                (Some(Bound::Map(map)), _) => {
                    let map = map.as_ref().context("cannot keep a map open")?;
                    bpf::pin(map, &staged).context("cannot pin the tables").map(|()| staged)?
                }
                (None, Home::Ledger(_)) => self.pins.path_of(spec),
                (Some(Bound::Placeholder) | None, _) => staged,
            };
            aya.map_pin_path(spec.name, path);
            Result::Ok(())
        };
        let object = (maps::ALL.iter().try_for_each(&mut stage))
            .and_then(|()| aya.load(&object).context("cannot prepare the eBPF object"));
        // If this fails, the leftover pins do no harm, and the next load removes them.
        let _ = pins::remove(&staging);
        object
    }
}

/// Loads one of an object's XDP programs into the kernel, which runs the verifier on it.
pub fn load_xdp(object: &mut Ebpf, name: &str) -> Result<Program> {
    let program = object.program_mut(name).ok_or(error!(Failed, "the object lacks {name}"))?;
    let program: &mut Xdp = program.try_into().context(format_args!("{name} is no XDP program"))?;
    program.load().map_err(refusal)?;
    let info = program.info().context("cannot look at the loaded program")?;
    let fd = program.fd().context("the program is not loaded")?;
    Ok(Program {
        fd: Arc::new(fd.try_clone().context("cannot keep the program open")?),
        id: info.id(),
        is_compiled: info.size_jitted() > 0,
        instructions: info.size_translated().unwrap_or(0) / 8,
        verified_instructions: info.verified_instruction_count().unwrap_or(0),
    })
}

pub fn classifier<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    let program = object.program_mut(name).ok_or(error!(Failed, "the object lacks {name}"))?;
    program.try_into().context(format_args!("{name} is no TC program"))
}

pub fn load_classifier(object: &mut Ebpf, name: &str) -> Result<()> {
    classifier(object, name)?.load().map_err(refusal)
}

/// Describes a load error with the kernel's version and the verifier's last lines.
pub fn refusal(error: ProgramError) -> Error {
    let ProgramError::LoadError { io_error, verifier_log } = &error else {
        return error!(Failed, "{}", with_sources(&error));
    };
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let log = verifier_log.to_string();
    if let Some(map) = patch::unbound_map_in(&log) {
        return error!(
            Failed,
            "a program uses the map {map}, which is not bound; this is a bug in xdpd"
        );
    }
    if log.contains("cannot use helper bpf_xdp_adjust_meta") {
        return error!(
            Refused,
            "Linux {} does not allow XDP metadata, which a mark travels in; remove the mark",
            release.trim()
        );
    }
    let is_statistics = |line: &&str| {
        ["subprog ", "stack depth", "verification time"].iter().any(|start| line.starts_with(start))
    };
    let lines: Vec<&str> = log.lines().filter(|line| !is_statistics(line)).collect();
    error!(
        Failed,
        "Linux {} refused the program ({io_error}); xdpd needs 6.1 or newer. The verifier said: {}",
        release.trim(),
        lines[lines.len().saturating_sub(8)..].join(" | ")
    )
}
