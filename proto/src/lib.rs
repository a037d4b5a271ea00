//! The gRPC API of xdpd: messages, client and server, generated from `xdpd/v1/*.proto`.

mod fields;

pub use fields::Texts;
pub use xdpd_abi::tables::BLOCK_SET;

/// Package `xdpd.v1`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("xdpd.v1");
}

/// The encoded `FileDescriptorSet`, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Where the daemon listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/xdpd/xdpd.sock";

/// The most entries that one `AddEntries` or `RemoveEntries` request may carry.
pub const MAX_BATCH: usize = 65_536;

/// The most frames of a capture file that one `Traffic` request may carry.
pub const MAX_FILE_SAMPLES: usize = 10_000;

/// The metadata key for the TCP session that a change must not cut off, in `SSH_CONNECTION` form.
pub const SESSION_KEY: &str = "xdpd-session";

/// The metadata key on the error for a change that would cut off the caller's session.
pub const CUTS_OFF_KEY: &str = "xdpd-cuts-off";

impl v1::Volume {
    /// All its packets, passed and dropped.
    pub fn packets(self) -> u64 {
        self.passed_packets + self.dropped_packets
    }
}
