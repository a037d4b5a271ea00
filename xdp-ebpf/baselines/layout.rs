//! The layouts that the driver program shares with the benchmark that loads it.

/// Frames differ in these 16 bytes only. They hold an IPv6 source, or else IPv4's TTL, protocol,
/// checksum and addresses, and both ports.
pub type Patch = [u64; 2];
pub const PATCH_OFFSET: usize = 22;
/// A patch's first byte is also written here, as the TCP flags of an IPv4 frame.
pub const FLAGS_OFFSET: usize = 47;

/// Patches are stored a page at a time.
pub const PAGE: usize = 256;
pub type Page = [Patch; PAGE];

/// The driver records the time once per this many frames. Even a slow lap fits into a time slice.
pub const LAP: u64 = 256;

/// This CPU's count of frames, its start position, and the number of patches minus one, as a mask.
pub type Cursor = [u64; 3];

/// In the flat table, an entry of this value or more points to the group `entry - FIRST_GROUP`.
pub const FIRST_GROUP: u32 = 2;
