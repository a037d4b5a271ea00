//! The constants that specialise a program for one policy and one interface.
//!
//! The loader writes them into the instructions. The verifier therefore removes whatever a switch
//! turns off, and what remains reads no memory to learn an offset. A switch is off at zero, and so
//! is any offset.

use bytemuck::{Pod, Zeroable};

use crate::tables::FIELDS;
use crate::trie::Root;

/// The compiled program holds this plus a word's position in [`Settings`] where that word belongs.
/// In a 64-bit load, it stands for the address in the compiled rules that the word is the offset of.
pub const PLACEHOLDER: u32 = 0x7A5D_0000;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    pub interface: InterfaceSettings,
    pub uses: Uses,
    pub rules: RuleSettings,
    /// The IPv4 and IPv6 roots in the map of sets.
    pub set_roots: [Root; 2],
    pub trace: TraceSettings,
    /// The loader's descriptor for the map of compiled rules, into which the offsets point.
    pub rules_map: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct InterfaceSettings {
    pub slot: u32,
    /// Where its outcomes are counted: its slot, unless a stand-in has taken the map's place.
    pub counters: u32,
    pub generic: u32,
    /// For routing: the device's index, and its MAC address as three 16-bit words in memory order.
    pub index: u32,
    pub mac: [u32; 3],
    /// Packets are copied out for a capture, or reported for an explanation.
    pub observed: u32,
    /// This program is for test runs, which leave no trace. Holds the receive queue plus one.
    pub explaining: u32,
    /// Offsets of [`Action`](crate::tables::Action) records.
    pub default: u32,
    pub malformed: u32,
    pub neighbors: u32,
    /// The offset of the row of rules that apply to this interface.
    pub row: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Uses {
    pub block: u32,
    /// The source is looked up in the sets, for a rule or for the block.
    pub source_sets: u32,
    /// Any field beyond addresses, protocol and ports.
    pub rare_fields: u32,
    /// Any action but pass and drop, or a mark.
    pub redirects: u32,
    pub tx: u32,
    pub cpu: u32,
    pub forward: u32,
    pub broadcast: u32,
    pub rewrites: u32,
    pub route: u32,
    pub xsk: u32,
    pub marks: u32,
    pub hashing: u32,
    pub tunnels: u32,
    pub adaptive: u32,
    pub round_robin: u32,
    /// The longest list of limits on a rule.
    pub limits: u32,
    pub source_limits: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct RuleSettings {
    /// The offset of the [`Header`](crate::tables::Header), from which all others count: zero.
    pub start: u32,
    /// Keeps an offset inside the tables, whose size is a power of two.
    pub offset_mask: u32,
    /// How many words of 64 rules there are.
    pub words: u32,
    /// The offset of the rules' actions: by position, or up to 64 rules by `bit_slot`.
    pub actions: u32,
    /// The offset of each word's best priority, as `u16`.
    pub word_priorities: u32,
    /// The offsets of the rows for set membership, by class.
    pub source_set_rows: u32,
    pub destination_set_rows: u32,
    pub fields: [FieldSettings; FIELDS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FieldSettings {
    /// For a number, the offset of its lookup table. For an address, that of its `AddressRow`s.
    pub table: u32,
    /// For an address, the IPv4 and IPv6 tries of row numbers. MACs use the second.
    pub roots: [Root; 2],
}

/// What the tracepoint programs need to know of the running kernel and of this daemon.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TraceSettings {
    pub cpumap_id: u32,
    pub netns_inode: u32,
    /// Byte offsets of `net_device.ifindex`, `net_device.nd_net.net` and `net.ns.inum`.
    pub device_index: u32,
    pub device_net: u32,
    pub net_inode: u32,
    /// Byte offsets of `bpf_prog.aux` and `bpf_prog_aux.id`.
    pub program_aux: u32,
    pub aux_id: u32,
}
