//! Describes a snapshot and the kernel's counters, for the API and the metrics alike.

mod ledger;
pub mod listings;
pub mod policy;
mod stats;
mod status;

pub use stats::{TARGETS, errno_names, stats};
pub use status::status;

pub fn volume(volume: xdpd_guard::Volume) -> xdpd_proto::v1::Volume {
    xdpd_proto::v1::Volume {
        passed_packets: volume.passed_packets.round() as u64,
        passed_bytes: volume.passed_bytes.round() as u64,
        dropped_packets: volume.dropped_packets.round() as u64,
        dropped_bytes: volume.dropped_bytes.round() as u64,
    }
}
