//! Specialises the embedded object and loads its programs.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use aya::programs::{ProgramError, ProgramFd, Xdp};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use object::{Object, ObjectSection, SectionKind};
use xdpd_abi::settings::{PLACEHOLDER, Settings};

use super::ledger::Ledger;
use super::pins;
use crate::error::{Context, Error, Result, error, with_sources};
use crate::sys::bpf;

static OBJECT: &[u8] = include_bytes!("../../../xdp-ebpf/object/xdpd.bpf.o");

/// The maps that differ from one load to the next.
const STAGED: [&str; 3] = ["RULES", "SETS", "BUCKETS"];
/// `BPF_ALU64 | BPF_MOV | BPF_K`
const MOVE_CONSTANT: u8 = 0xB7;

pub struct Program {
    pub fd: ProgramFd,
    pub id: u32,
    pub instructions: u32,
    pub verified_instructions: u32,
}

pub struct Loader {
    /// Kept, because making one reads all the kernel's BTF.
    aya: EbpfLoader<'static>,
    staging: PathBuf,
    /// Where each constant is in the object, and which word of the settings belongs there.
    placeholders: Vec<(usize, usize)>,
}

impl Loader {
    pub fn new(ledger: &Path, staging: PathBuf) -> Result<Self> {
        let mut aya = EbpfLoader::new();
        aya.btf(None).verifier_log_level(VerifierLogLevel::default());
        for name in Ledger::MAPS {
            aya.map_pin_path(name, ledger.join(name.to_lowercase()));
        }
        for name in STAGED {
            aya.map_pin_path(name, staging.join(name.to_lowercase()));
        }
        Ok(Self { aya, staging, placeholders: placeholders()? })
    }

    /// Gives the programs that `work` loads these maps, in the order of [`STAGED`]. Aya takes an
    /// existing map only from a pin. For one that is `None` it makes a placeholder.
    pub fn with_maps<T>(
        &mut self,
        maps: [Option<BorrowedFd<'_>>; 3],
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        pins::remove(&self.staging)?;
        pins::make_dir(&self.staging)?;
        let staged = STAGED.iter().zip(maps).try_for_each(|(name, map)| {
            let pin = |map| bpf::pin(map, &self.staging.join(name.to_lowercase()));
            map.map_or(Ok(()), pin).context("cannot pin the tables")
        });
        let result = staged.and_then(|()| work(self));
        // What is left behind does no harm, and the next load removes it.
        let _ = pins::remove(&self.staging);
        result
    }

    pub fn object(&mut self, settings: &Settings) -> Result<Ebpf> {
        let words: &[u32] = bytemuck::cast_slice(std::slice::from_ref(settings));
        let mut object = OBJECT.to_vec();
        for &(offset, word) in &self.placeholders {
            object[offset..offset + 4].copy_from_slice(&words[word].to_le_bytes());
        }
        self.aya.load(&object).context("cannot prepare the eBPF object")
    }

    pub fn xdp(&mut self, settings: &Settings) -> Result<Program> {
        let mut object = self.object(settings)?;
        let program = object.program_mut("xdpd").ok_or(error!(Failed, "the object lacks xdpd"))?;
        let program: &mut Xdp = program.try_into().context("xdpd is no XDP program")?;
        program.load().map_err(refusal)?;
        let info = program.info().context("cannot look at the loaded program")?;
        let fd = program.fd().context("the program is not loaded")?;
        Ok(Program {
            fd: fd.try_clone().context("cannot keep the program open")?,
            id: info.id(),
            instructions: info.size_translated().unwrap_or(0) / 8,
            verified_instructions: info.verified_instruction_count().unwrap_or(0),
        })
    }
}

fn placeholders() -> Result<Vec<(usize, usize)>> {
    let aligned = OBJECT.to_vec();
    let file = object::File::parse(&*aligned).map_err(|why| error!(Failed, "bad object: {why}"))?;
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    let instructions = code
        .filter_map(|section| section.file_range())
        .flat_map(|(start, size)| (start as usize..(start + size) as usize).step_by(8));
    let found = instructions.filter_map(|at| {
        let &[MOVE_CONSTANT, _, _, _, a, b, c, d] = OBJECT.get(at..at + 8)? else { return None };
        let word = u32::from_le_bytes([a, b, c, d]).wrapping_sub(PLACEHOLDER) as usize;
        (word < size_of::<Settings>() / 4).then_some((at + 4, word))
    });
    Ok(found.collect())
}

/// Names the kernel and keeps only the verifier's last lines, which hold the cause.
pub fn refusal(error: ProgramError) -> Error {
    let ProgramError::LoadError { io_error, verifier_log } = &error else {
        return error!(Failed, "{}", with_sources(&error));
    };
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let log = verifier_log.to_string();
    let lines: Vec<&str> = log.lines().collect();
    error!(
        Failed,
        "Linux {} refused the program ({io_error}); xdpd needs 6.1 or newer. The verifier said: {}",
        release.trim(),
        lines[lines.len().saturating_sub(8)..].join(" | ")
    )
}
