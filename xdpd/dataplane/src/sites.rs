//! Writes the settings into the instructions that the object lists for that.

use aya_obj::generated::BPF_PSEUDO_MAP_VALUE;
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};
use xdpd_abi::settings::{SITES_SECTION, Settings};
use xdpd_policy::error::{Result, error};

static OBJECT: &[u8] = include_bytes!("../../../xdp-ebpf/object/xdpd.bpf.o");

/// `BPF_ALU64 | BPF_MOV | BPF_K`
const MOVE_CONSTANT: u8 = 0xB7;
/// `BPF_ALU64 | BPF_AND | BPF_K`
const AND_CONSTANT: u8 = 0x57;
/// `BPF_LD | BPF_DW | BPF_IMM`
const LOAD_WIDE: u8 = 0x18;

/// Where each site's instruction is in the object, and which word of the settings belongs there.
pub struct Sites(Vec<(usize, usize)>);

impl Sites {
    pub fn read() -> Result<Self> {
        let aligned = OBJECT.to_vec();
        let sites = object::File::parse(&*aligned).ok().and_then(|file| list(&file));
        sites
            .map(Self)
            .ok_or_else(|| error!(Failed, "the eBPF object has a bad list of patch sites"))
    }

    /// The object, specialised.
    pub fn patch(&self, settings: &Settings) -> Vec<u8> {
        let words: &[u32] = bytemuck::cast_slice(std::slice::from_ref(settings));
        let mut object = OBJECT.to_vec();
        for &(offset, word) in &self.0 {
            let code = &mut object[offset..];
            code[4..8].copy_from_slice(&words[word].to_le_bytes());
            if code[0] == LOAD_WIDE {
                // The kernel turns a map's descriptor into the address of its only value.
                code[1] |= (BPF_PSEUDO_MAP_VALUE as u8) << 4;
            }
        }
        object
    }
}

fn list(file: &object::File<'_>) -> Option<Vec<(usize, usize)>> {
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
        let sites = Sites::read().unwrap();
        let patched = sites.patch(&bytemuck::cast([u32::MAX; size_of::<Settings>() / 4]));
        let changed =
            (0..OBJECT.len()).filter(|&at| patched[at] != OBJECT[at]).map(|at| at / 8 * 8);
        let listed = sites.0.iter().map(|site| site.0);
        let [changed, listed]: [std::collections::BTreeSet<_>; 2] =
            [changed.collect(), listed.collect()];
        assert!(listed.len() > 100 && listed.len() == sites.0.len());
        assert_eq!(changed, listed);
    }
}
