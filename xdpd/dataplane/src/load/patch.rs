//! Patches the embedded object before it is loaded.
//!
//! The object lists its patch sites: instructions whose constant is one word of [`Settings`]. Also,
//! the address of each unbound map is replaced with a plain number, so that the verifier refuses
//! any program that can reach a use of that map.

use aya_obj::generated::BPF_PSEUDO_MAP_VALUE;
use object::elf::Rel64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind};
use xdpd_abi::maps::{self, Spec};
use xdpd_abi::settings::{SITES_SECTION, Settings};
use xdpd_policy::error::{Result, error};

static OBJECT: &[u8] = include_bytes!("../../../../xdp-ebpf/object/xdpd.bpf.o");

/// `BPF_ALU64 | BPF_MOV | BPF_K`
const MOVE_CONSTANT: u8 = 0xB7;
/// `BPF_ALU64 | BPF_AND | BPF_K`
const AND_CONSTANT: u8 = 0x57;
/// `BPF_LD | BPF_DW | BPF_IMM`
const LOAD_WIDE: u8 = 0x18;

/// An unbound map's address is replaced with this number plus the map's index in `maps::ALL`.
const UNBOUND: u32 = 0x0BAD_0000;

/// An instruction that loads a map's address. The numbers are byte offsets in the object.
struct MapUse {
    row: usize,
    instruction: usize,
    relocation: usize,
}

pub struct Patcher {
    /// For each patch site, its offset in the object and the index of its word in [`Settings`].
    settings: Vec<(usize, usize)>,
    map_uses: Vec<MapUse>,
}

impl Patcher {
    pub fn read() -> Result<Self> {
        let aligned = OBJECT.to_vec();
        let sites = object::File::parse(&*aligned).ok().and_then(|file| {
            Some(Self { settings: patch_sites(&file)?, map_uses: map_uses(&file)? })
        });
        sites.ok_or_else(|| error!(Failed, "the eBPF object has a bad list of patch sites"))
    }

    /// Returns the specialised object.
    pub fn patch(&self, settings: &Settings, is_unbound: impl Fn(&Spec<()>) -> bool) -> Vec<u8> {
        let words: &[u32] = bytemuck::cast_slice(std::slice::from_ref(settings));
        let mut object = OBJECT.to_vec();
        for &(offset, word) in &self.settings {
            let code = &mut object[offset..];
            code[4..8].copy_from_slice(&words[word].to_le_bytes());
            if code[0] == LOAD_WIDE {
                // The word is a map's descriptor. This flag has the kernel replace it with the
                // address of the map's value.
                code[1] |= (BPF_PSEUDO_MAP_VALUE as u8) << 4;
            }
        }
        for site in self.map_uses.iter().filter(|site| is_unbound(&maps::ALL[site.row])) {
            let number = UNBOUND + site.row as u32;
            object[site.instruction + 4..][..4].copy_from_slice(&number.to_le_bytes());
            // Make Aya skip the relocation: set its first field, the offset, outside any function.
            object[site.relocation..][..8].fill(u8::MAX);
        }
        object
    }
}

/// If the verifier refused a program for using an unbound map, returns that map's name.
pub fn unbound_map_in(verifier_log: &str) -> Option<&'static str> {
    let has_got_a_number = verifier_log.contains("expected=map_ptr");
    let mention = |row: usize| verifier_log.rfind(&format!("= {:#x}", UNBOUND + row as u32));
    let (_, row) = (0..maps::ALL.len()).filter_map(|row| Some((mention(row)?, row))).max()?;
    has_got_a_number.then_some(maps::ALL[row].name)
}

fn map_uses(file: &object::File<'_>) -> Option<Vec<MapUse>> {
    let mut uses = Vec::new();
    for code in file.sections().filter(|section| section.kind() == SectionKind::Text) {
        let Some(table) = file.section_by_name(&format!(".rel{}", code.name().ok()?)) else {
            continue;
        };
        let (code_start, table_start) = (code.file_range()?.0, table.file_range()?.0);
        for (position, (offset, relocation)) in code.relocations().enumerate() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else { return None };
            let name = file.symbol_by_index(symbol).ok()?.name().ok()?;
            uses.extend(maps::ALL.iter().position(|spec| spec.name == name).map(|row| MapUse {
                row,
                instruction: (code_start + offset) as usize,
                relocation: table_start as usize + position * size_of::<Rel64<LittleEndian>>(),
            }));
        }
    }
    Some(uses)
}

fn patch_sites(file: &object::File<'_>) -> Option<Vec<(usize, usize)>> {
    let section = file.section_by_name(SITES_SECTION)?;
    let records = section.data().ok()?;
    let site = |(position, relocation): (u64, object::Relocation)| {
        let RelocationTarget::Symbol(symbol) = relocation.target() else { return None };
        let symbol = file.symbol_by_index(symbol).ok()?;
        let (start, _) = file.section_by_index(symbol.section_index()?).ok()?.file_range()?;
        let record = records.get(position as usize..)?.get(..16)?;
        let [address, word] = bytemuck::pod_read_unaligned::<[u64; 2]>(record).map(u64::from_le);
        let offset = (start + symbol.address() + address) as usize;
        let is_blank = matches!(
            OBJECT.get(offset..offset + 8)?,
            [MOVE_CONSTANT | AND_CONSTANT | LOAD_WIDE, _, 0, 0, 0, 0, 0, 0]
        );
        (is_blank && (word as usize) < size_of::<Settings>() / 4).then_some((offset, word as usize))
    };
    let sites: Vec<_> = section.relocations().map(site).collect::<Option<_>>()?;
    (sites.len() * 16 == records.len()).then_some(sites)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_instructions_change() {
        let sites = Patcher::read().unwrap();
        let patched =
            sites.patch(&bytemuck::cast([u32::MAX; size_of::<Settings>() / 4]), |_| false);
        let changed =
            (0..OBJECT.len()).filter(|&at| patched[at] != OBJECT[at]).map(|at| at / 8 * 8);
        let listed = sites.settings.iter().map(|site| site.0);
        let [changed, listed]: [std::collections::BTreeSet<_>; 2] =
            [changed.collect(), listed.collect()];
        assert!(listed.len() > 100 && listed.len() == sites.settings.len());
        assert_eq!(changed, listed);
    }
}
