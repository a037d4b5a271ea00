//! The constants that specialise a program.
//!
//! The loader writes them into the instructions, so the verifier removes the code behind a feature
//! flag that is zero. An ordinary rule edit changes only the tables, not these constants.

use bytemuck::{Pod, Zeroable};

use crate::fields::{FIELDS, Field};
use crate::tables::ActionKind;
use crate::trie::Root;

/// The ELF section that lists the instructions to patch. Each entry is two 64-bit words: the
/// instruction's address, and the index of the 32-bit word of [`Settings`] to write into it.
pub const SITES_SECTION: &str = ".xdpd.sites";

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    pub uses: Uses,
    pub tables: TableSettings,
    pub contexts: ContextSettings,
    /// The slots of the later stages in the program array, for tail calls.
    pub portless_slot: u32,
    pub general_slot: u32,
    pub inspect_slot: u32,
    pub reply_slot: u32,
    pub sample_slot: u32,
    pub forwarded_slot: u32,
    /// Set for the sampler and the observer, which must not change the flow table.
    pub flows_read_only: u32,
    /// For the observer: the selector of the capture filters, compiled as one rule per tap.
    pub filters: u32,
    pub entry: EntrySettings,
    pub test_run: TestRunSettings,
    pub trace: TraceSettings,
    pub ipsec: IpsecSettings,
    pub listener: ListenerSettings,
}

/// The feature flags of an interface. Interfaces with the same flags share their programs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Uses {
    pub block: u32,
    pub rules: u32,
    /// There are more than 64 rules, so a row no longer fits into one word.
    pub many_rules: u32,
    pub fields: [u32; FIELDS],
    /// Some rule has a match field outside the 5-tuple.
    pub rare_fields: u32,
    /// Some of `fields` may be idle, and need no lookup.
    pub idle_fields: u32,
    /// The index of an IPv4 table may cover just a window of the address space.
    pub range_windows: u32,
    /// For each address field, whether rules have `[IPv4, IPv6]` prefixes. MACs use the second.
    pub tries: [[u32; 2]; FIELDS],
    /// Whether rules match the `[source, destination]` against sets.
    pub sets: [u32; 2],
    /// The largest number of limits on one rule.
    pub limits: u32,
    /// Some limit is per source or per destination. The next flag is for per destination only.
    pub address_limits: u32,
    pub destination_limits: u32,
    /// Some rule sets a mark, or has an action other than pass and drop.
    pub redirects: u32,
    pub actions: [u32; ActionKind::ALL.len()],
    pub broadcast: u32,
    pub rewrites: u32,
    pub marks: u32,
    pub hashing: u32,
    pub tunnels: u32,
    pub adaptive: u32,
    pub round_robin: u32,
    /// Some pool needs to know how full its CPUs' queues are.
    pub queues: u32,
    /// Some packets need the inspection stage: for `continue`, for one of the flags below, or for
    /// `state` or `payload`, whose flags are in `fields`.
    pub inspection: u32,
    /// Some rule distinguishes the state `listening` from `none`, which takes more lookups.
    pub listening: u32,
    pub exceptions: u32,
    pub logs: u32,
    pub bans: u32,
    pub rejects: u32,
    pub syncookies: u32,
    /// The programs learn which sources are known, for the guard or for the rules.
    pub sources: u32,
    /// Some rule has the action `challenge`, or a limit with `over = "challenge"`.
    pub challenges: u32,
    pub sheds: u32,
    /// The frames that `forward:` and `route` send out are noted, as the egress program would.
    pub notes_forwards: u32,
    /// Some packets go on to another program once they are counted: for that, or for `program:`.
    pub hands_on: u32,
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
        self.rejects | self.syncookies | self.challenges != 0
    }
}

/// Where a program finds the compiled rules and the sets.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TableSettings {
    /// The file descriptor of the map of compiled rules. The kernel turns it into an address.
    pub rules_map: u32,
    /// These mask a [`Selector`](crate::tables::Selector) to the offset of its bank or interface.
    pub bank_mask: u32,
    pub interface_mask: u32,
    /// Masks that keep an offset inside a bank and align it to 1, 2, 4 or 8 bytes.
    pub offset_masks: [u32; 4],
    /// The IPv4 and IPv6 roots in the map of sets.
    pub set_roots: [Root; 2],
}

/// Where the per-CPU contexts are. They lie side by side in an array map's only value, because
/// indexing that takes half the instructions of a lookup in a per-CPU map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ContextSettings {
    /// The map's file descriptor. The kernel turns it into an address.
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

/// For a program that is loaded only for test runs, such as `explain`. It leaves no state behind.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TestRunSettings {
    pub on: u32,
    /// A test run has no link and cannot choose its receive queue, so it uses these values.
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

/// Where the action `route` finds the IPsec policies of a frame's network namespace. If everything
/// is zero, `route` cannot check them, and leaves every packet to the kernel.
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

/// Where a socket keeps the options that change its window scale, and its SYN-ACK's sequence
/// number. If all are zero, no cookie offers window scaling, and any segment may end a handshake.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ListenerSettings {
    /// The byte offset of `tcp_sock.window_clamp`.
    pub window_clamp: u32,
    /// The byte offset of `sock.sk_userlocks`, and the bit in it that `SO_RCVBUF` sets.
    pub locks: u32,
    pub buffer_lock: u32,
    /// The byte offset of `tcp_request_sock.snt_isn`.
    pub sent_sequence: u32,
}
