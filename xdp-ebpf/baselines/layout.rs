//! What the driver and the benchmark that loads it agree on.

/// Frames differ in these 16 bytes only. They hold an IPv6 source, or else IPv4's TTL, protocol,
/// checksum and addresses, and both ports.
pub type Patch = [u64; 2];
pub const PATCH_OFFSET: usize = 22;
/// The first of them goes here as well: it doubles as the TCP flags of an IPv4 frame.
pub const FLAGS_OFFSET: usize = 47;

/// Patches are stored a page at a time.
pub const PAGE: usize = 256;
pub type Page = [Patch; PAGE];

/// The driver notes the time once in this many frames. Even a slow lap is shorter than a time slice.
pub const LAP: u64 = 256;

/// How many frames this CPU has run, where it started, and the number of frames less one.
pub type Cursor = [u64; 3];

/// In the flat table, an entry from this value on is the number of a group of 256, plus this value.
pub const FIRST_GROUP: u32 = 2;
