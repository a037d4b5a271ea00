//! The ring buffers through which programs send to the daemon.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use aya::maps::{Map, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use xdpd_policy::error::{Context, Result};

pub fn reader(ring: &OwnedFd) -> Result<RingBuf<MapData>> {
    let doing = "cannot read a ring buffer";
    let data = MapData::from_fd(ring.try_clone().context(doing)?).context(doing)?;
    RingBuf::try_from(Map::RingBuf(data)).context(doing)
}

/// Blocks until the ring has a record or the timeout passes.
pub fn wait(ring: impl AsFd, timeout: Duration) {
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], timeout);
}
