//! Specialises the embedded object and loads its programs.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use aya::programs::{ProgramError, ProgramFd, Xdp};
use aya::{Ebpf, EbpfLoader};
use aya_obj::generated::BPF_PSEUDO_MAP_VALUE;
use object::{Object, ObjectSection, SectionKind};
use xdpd_abi::settings::{PLACEHOLDER, Settings};

use super::ledger::Ledger;
use super::pins;
use crate::error::{Context, Error, Result, error, with_sources};
use crate::sys::bpf;

static OBJECT: &[u8] = include_bytes!("../../../xdp-ebpf/object/xdpd.bpf.o");

/// The maps that differ from one load to the next.
const STAGED: [&str; 6] = ["SETS", "BUCKETS", "BROADCASTS", "TAPS", "RECORDS", "ANSWER"];
const MAX_QUEUES: u32 = 1024;
const SOCKETS: &str = "SOCKETS";
/// `BPF_ALU64 | BPF_MOV | BPF_K`
const MOVE_CONSTANT: u8 = 0xB7;
/// `BPF_ALU64 | BPF_AND | BPF_K`
const AND_CONSTANT: u8 = 0x57;
/// `BPF_LD | BPF_DW | BPF_IMM`, which is two instructions long.
const LOAD_WIDE: u8 = 0x18;

#[derive(Clone)]
pub struct Program {
    pub fd: Arc<ProgramFd>,
    /// It only lets a driver transmit, and enforces nothing.
    pub is_pass_through: bool,
    pub id: u32,
    pub is_compiled: bool,
    pub instructions: u32,
    pub verified_instructions: u32,
}

pub struct Loader {
    /// Kept, because making one reads all the kernel's BTF.
    aya: EbpfLoader<'static>,
    ledger: PathBuf,
    staging: PathBuf,
    /// Where each placeholder's instruction is in the object, and which word of the settings belongs there.
    placeholders: Vec<(usize, usize)>,
}

impl Loader {
    pub fn new(ledger: PathBuf, staging: PathBuf) -> Result<Self> {
        let mut aya = EbpfLoader::new();
        aya.btf(None).map_max_entries(SOCKETS, MAX_QUEUES);
        Ok(Self { aya, ledger, staging, placeholders: placeholders()? })
    }

    /// Gives the programs that `work` loads the ledger's maps and these. Aya takes an existing map
    /// only from a pin. It makes a stand-in for any other, and for those in `stand_ins`.
    pub fn with_maps<T>(
        &mut self,
        maps: &[(&str, BorrowedFd<'_>)],
        stand_ins: &[&str],
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        for name in Ledger::MAPS.into_iter().chain(STAGED).chain([SOCKETS]) {
            let lasts = Ledger::MAPS.contains(&name) && !stand_ins.contains(&name);
            let dir = if lasts { &self.ledger } else { &self.staging };
            self.aya.map_pin_path(name, dir.join(name.to_lowercase()));
        }
        pins::remove(&self.staging)?;
        pins::make_dir(&self.staging)?;
        let staged = maps.iter().try_for_each(|(name, map)| {
            bpf::pin(map, &self.staging.join(name.to_lowercase())).context("cannot pin the tables")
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
            let code = &mut object[offset..];
            if code[0] == LOAD_WIDE {
                // The kernel turns a map and an offset in its only value into an address.
                code[1] |= (BPF_PSEUDO_MAP_VALUE as u8) << 4;
                code[4..8].copy_from_slice(&settings.rules_map.to_le_bytes());
                code[12..16].copy_from_slice(&words[word].to_le_bytes());
            } else {
                code[4..8].copy_from_slice(&words[word].to_le_bytes());
            }
        }
        self.aya.load(&object).context("cannot prepare the eBPF object")
    }

    /// `sockets` is the pin of the interface's AF_XDP map, which is created if it is not there.
    pub fn xdp(&mut self, settings: &Settings, sockets: Option<PathBuf>) -> Result<Program> {
        self.aya.map_pin_path(SOCKETS, sockets.unwrap_or_else(|| self.staging.join("sockets")));
        self.program("xdpd", settings)
    }

    pub fn pass_through(&mut self) -> Result<Program> {
        Ok(Program { is_pass_through: true, ..self.program("xdpd_pass", &Settings::default())? })
    }

    fn program(&mut self, name: &str, settings: &Settings) -> Result<Program> {
        let mut object = self.object(settings)?;
        let program = object.program_mut(name).ok_or(error!(Failed, "the object lacks {name}"))?;
        let program: &mut Xdp = program.try_into().context("xdpd is no XDP program")?;
        program.load().map_err(refusal)?;
        let info = program.info().context("cannot look at the loaded program")?;
        let fd = program.fd().context("the program is not loaded")?;
        Ok(Program {
            fd: Arc::new(fd.try_clone().context("cannot keep the program open")?),
            is_pass_through: false,
            id: info.id(),
            is_compiled: info.size_jitted() > 0,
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
        let &[MOVE_CONSTANT | AND_CONSTANT | LOAD_WIDE, _, _, _, a, b, c, d] =
            OBJECT.get(at..at + 8)?
        else {
            return None;
        };
        let word = u32::from_le_bytes([a, b, c, d]).wrapping_sub(PLACEHOLDER) as usize;
        (word < size_of::<Settings>() / 4).then_some((at, word))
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
    if log.contains("cannot use helper bpf_xdp_adjust_meta") {
        return error!(
            Refused,
            "Linux {} does not allow XDP metadata, which a mark travels in; remove the mark",
            release.trim()
        );
    }
    let is_statistics = |line: &&str| {
        ["subprog ", "stack depth", "verification time"].iter().any(|it| line.starts_with(it))
    };
    let lines: Vec<&str> = log.lines().filter(|line| !is_statistics(line)).collect();
    error!(
        Failed,
        "Linux {} refused the program ({io_error}); xdpd needs 6.1 or newer. The verifier said: {}",
        release.trim(),
        lines[lines.len().saturating_sub(8)..].join(" | ")
    )
}
