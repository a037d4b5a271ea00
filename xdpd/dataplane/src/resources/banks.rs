//! The map of compiled rules. It has several banks: a new policy is written into a free one, and
//! the links are then switched to it without loading a program.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use xdpd_abi::maps::RULES;
use xdpd_abi::settings::TableSettings;
use xdpd_abi::tables::{Control, FIRST_BANK, Interface, MAX_BYTES, Selector, TAIL_BYTES};
use xdpd_abi::trie::Root;
use xdpd_compile::{CompiledRules, constants, copy_in};
use xdpd_policy::error::{Context, Result};

use super::lease::{Lease, Leases};
use crate::maps::create;
use crate::sys::bpf;
use crate::sys::mapped::MappedArray;

const MIN_BANK_BYTES: usize = 128 << 10;
/// An old bank is reusable only after a grace period, so more banks allow more frequent changes.
const MAX_BANKS: usize = 8;
/// Banks beyond the first two are added only while the map stays within this size.
const PREFERRED_MAP_BYTES: usize = 4 << 20;

pub struct RuleMap {
    memory: MappedArray<AtomicU32>,
    bank_bytes: usize,
    banks: usize,
    leases: Leases,
}

impl RuleMap {
    /// Each bank has room for the rules to grow by at least half.
    pub fn for_rules(rules: &CompiledRules, secret: [u64; 3]) -> Result<Self> {
        let bank_bytes = Self::bank_bytes_for(rules);
        let banks =
            (PREFERRED_MAP_BYTES / bank_bytes).clamp(2, MAX_BANKS).min(MAX_BYTES / bank_bytes);
        Self::create(bank_bytes, banks, secret)
    }

    /// For a program that reads only the constants.
    pub fn without_rules(secret: [u64; 3]) -> Result<Self> {
        Self::create(size_of::<Interface>(), 1, secret)
    }

    fn create(bank_bytes: usize, banks: usize, secret: [u64; 3]) -> Result<Self> {
        let bytes = FIRST_BANK + banks * bank_bytes + TAIL_BYTES;
        let memory = create::mapped(RULES.with_value_size(bytes as u32))
            .context(format_args!("cannot get {} MiB for the rules", (bytes >> 20) + 1))?;
        copy_in(&memory, bytemuck::cast_slice(&[constants(secret)]));
        Ok(Self { memory, bank_bytes, banks, leases: Leases::default() })
    }

    fn bank_bytes_for(rules: &CompiledRules) -> usize {
        (rules.words.len() * 6).next_power_of_two().clamp(MIN_BANK_BYTES, MAX_BYTES)
    }

    /// Whether the rules fit into a bank, without being so small that most of the map is wasted.
    pub fn suits(&self, rules: &CompiledRules) -> bool {
        rules.words.len() * 4 <= self.bank_bytes
            && self.bank_bytes <= 4 * Self::bank_bytes_for(rules)
    }

    /// Takes a bank that no packet is reading, if there is one.
    pub fn lease_bank(&self) -> Option<Lease> {
        self.leases.free_abandoned();
        self.leases.take(0..self.banks as u32)
    }

    pub fn bank(&self, lease: &Lease) -> &[AtomicU32] {
        let start = FIRST_BANK + lease.number() as usize * self.bank_bytes;
        &self.memory[start / 4..][..self.bank_bytes / 4]
    }

    /// `interface` is the offset of the interface's record in the bank.
    pub fn selector(&self, bank: &Lease, interface: u32) -> Selector {
        Selector(bank.number() * self.bank_bytes as u32 + interface)
    }

    /// Switches a link to the selector's bank. Its packets see all earlier writes to that bank.
    pub fn select(&self, link: &Lease, selector: Selector) {
        let word = offset_of!(Control, selectors) / 4 + link.number() as usize;
        self.memory[word].store(selector.0, Ordering::Release);
    }

    pub fn settings(&self, set_roots: [Root; 2]) -> TableSettings {
        let (in_bank, in_map) =
            (self.bank_bytes as u32 - 1, (self.banks * self.bank_bytes) as u32 - 1);
        TableSettings {
            rules_map: bpf::raw(&self.memory),
            bank_mask: in_map & !in_bank,
            interface_mask: in_map & !(size_of::<Interface>() as u32 - 1),
            offset_masks: [0, 1, 3, 7].map(|low_bits| in_bank & !low_bits),
            set_roots,
        }
    }
}

const _: () = assert!(size_of::<Interface>() == 64, "a selector's flags rely on its alignment");
