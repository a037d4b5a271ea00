//! The constants that specialise a program.
//!
//! The loader writes them into the instructions, so the verifier removes whatever a switch turns
//! off. A switch is off at zero. What an ordinary rule edit changes is not here but in the tables.

use bytemuck::{Pod, Zeroable};

use crate::fields::{FIELDS, Field};
use crate::tables::ActionKind;
use crate::trie::Root;

/// The object's section that lists the patch sites. Each is two 64-bit words: an instruction's
/// address, and the position of the word of [`Settings`] that belongs there.
pub const SITES_SECTION: &str = ".xdpd.sites";

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    pub uses: Uses,
    pub tables: TableSettings,
    pub contexts: ContextSettings,
    /// Where the later stages are in the program array.
    pub portless_slot: u32,
    pub general_slot: u32,
    pub inspect_slot: u32,
    pub reply_slot: u32,
    pub sample_slot: u32,
    /// For the sampler and the observer, which leave the flows as they are.
    pub only_looks: u32,
    /// For the observer: the selector of the captures' filters, which are one rule for each tap.
    pub filters: u32,
    pub entry: EntrySettings,
    pub test_run: TestRunSettings,
    pub trace: TraceSettings,
    pub ipsec: IpsecSettings,
    pub listener: ListenerSettings,
}

/// The features that an interface needs. Interfaces that need the same ones share their programs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Uses {
    pub block: u32,
    pub rules: u32,
    /// More than 64.
    pub many_rules: u32,
    pub fields: [u32; FIELDS],
    /// Any field outside the 5-tuple.
    pub rare_fields: u32,
    /// For an address, whether rules name IPv4 prefixes, and IPv6 ones. MACs use the second.
    pub tries: [[u32; 2]; FIELDS],
    /// Whether rules name sets as the source, and as the destination.
    pub sets: [u32; 2],
    /// The longest list of limits on a rule.
    pub limits: u32,
    /// Limits for each source or destination, and the latter alone.
    pub address_limits: u32,
    pub destination_limits: u32,
    /// Any action but pass and drop, or a mark.
    pub redirects: u32,
    pub actions: [u32; ActionKind::ALL.len()],
    pub broadcast: u32,
    pub rewrites: u32,
    pub marks: u32,
    pub hashing: u32,
    pub tunnels: u32,
    pub adaptive: u32,
    pub round_robin: u32,
    /// A pool asks how full a queue is.
    pub queues: u32,
    /// Some packets go on to the inspection stage, for `continue` or for one of the switches below.
    /// `state` and `payload` are among `fields`.
    pub inspection: u32,
    /// A rule tells the state `listening` from `none`, which takes more lookups.
    pub listening: u32,
    pub exceptions: u32,
    pub logs: u32,
    pub bans: u32,
    pub rejects: u32,
    pub syncookies: u32,
    /// The guard is on, and has to know who began each UDP exchange.
    pub guard: u32,
}

impl Uses {
    pub const fn has_state(&self) -> bool {
        self.fields[Field::State as usize] != 0
    }

    /// Whether the egress program has to run. Cookies need it to see the kernel's own SYN-ACKs.
    pub const fn watches_egress(&self) -> bool {
        self.has_state() || self.syncookies != 0
    }

    pub const fn has_replies(&self) -> bool {
        self.rejects | self.syncookies != 0
    }
}

/// The maps that a program is bound to.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TableSettings {
    /// The loader's descriptor for the map of compiled rules, which becomes its address.
    pub rules_map: u32,
    /// Take a [`Selector`](crate::tables::Selector) to the offset of its bank, and of its interface.
    pub bank_mask: u32,
    pub interface_mask: u32,
    /// Keep an offset inside a bank, and aligned to 1, 2, 4 or 8 bytes.
    pub offset_masks: [u32; 4],
    /// The IPv4 and IPv6 roots in the map of sets.
    pub set_roots: [Root; 2],
}

/// Where the CPUs' contexts are: side by side in the only value of an array. That takes half the
/// instructions of a lookup in a per-CPU map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ContextSettings {
    /// The loader's descriptor for the map, which becomes its address.
    pub map: u32,
    /// One less than the number of contexts, which is a power of two.
    pub cpu_mask: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct EntrySettings {
    pub link: u32,
    /// An [`Arrival`](crate::context::Arrival).
    pub arrival: u32,
}

/// For a program that only answers test runs, which leave no trace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TestRunSettings {
    pub on: u32,
    /// A test run has no link and cannot choose its queue, so these stand in.
    pub selector: u32,
    pub rx_queue: u32,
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

/// Where `route` finds the IPsec policies of a frame's network namespace. With all of it zero, it
/// cannot tell, and leaves every packet to the kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct IpsecSettings {
    /// The kernel was built without IPsec.
    pub is_absent: u32,
    /// Byte offsets of `xdp_buff.rxq`, `xdp_rxq_info.dev` and `net_device.nd_net.net`.
    pub buffer_queue: u32,
    pub queue_device: u32,
    pub device_net: u32,
    /// Byte offsets of `net.xfrm.policy_count` and `net.xfrm.policy_default`.
    pub net_counts: u32,
    pub net_defaults: u32,
}

/// Where a listener keeps what makes its window scale differ from the host's, and what it has told a
/// client. With all of it zero, no cookie offers a scale, and any segment may end a handshake.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ListenerSettings {
    /// The byte offset of `tcp_sock.window_clamp`.
    pub window_clamp: u32,
    /// The byte of `sock.sk_userlocks`, and the bit in it that `SO_RCVBUF` sets.
    pub locks: u32,
    pub buffer_lock: u32,
    /// The byte offset of `tcp_request_sock.snt_isn`.
    pub sent_sequence: u32,
}
