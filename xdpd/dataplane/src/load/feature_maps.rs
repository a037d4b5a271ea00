//! Binds the maps that each feature needs. A large map is not created until a policy needs it.

use xdpd_abi::maps::*;
use xdpd_abi::settings::Uses;
use xdpd_policy::DeviceName;
use xdpd_policy::error::Result;

use super::kernel::Kernel;
use crate::maps::bindings::Bindings;
use crate::resources::flows::Flows;
use crate::resources::sources::Sources;
use crate::sys::bpf;

/// Binds the maps for live traffic. `sockets` names the interface whose AF_XDP map to bind, if any.
pub fn bind_for_policy(
    kernel: &Kernel,
    uses: &Uses,
    sockets: Option<&DeviceName>,
    bindings: &mut Bindings,
) -> Result<()> {
    let pins = &kernel.pins;
    if uses.limits != 0 {
        bindings.bind(BUCKETS, pins.open_map(BUCKETS)?);
    }
    if let Some(interface) = sockets {
        bindings.bind(SOCKETS, pins.open_map_at(&pins.sockets_of(interface), SOCKETS)?);
    }
    if uses.sources != 0 {
        kernel.open_sources()?.bind(bindings);
    }
    if uses.has_state() || uses.notes_forwards != 0 {
        Flows::open(pins)?.bind(bindings);
    }
    if uses.syncookies != 0 {
        kernel.return_paths()?.bind(bindings);
    }
    if uses.has_replies() || uses.logs | uses.bans != 0 {
        kernel.reports()?.bind(bindings);
    }
    Ok(())
}

/// Binds the maps for `explain`, which reads real flows and sockets but must not count or report.
pub fn bind_for_test_run(
    kernel: &Kernel,
    interface: &DeviceName,
    with_real_buckets: bool,
    bindings: &mut Bindings,
) -> Result<()> {
    bindings.use_placeholder(OUTCOMES);
    bindings.use_placeholder(RULE_TRAFFIC);
    bindings.use_placeholder(RULE_LIMITED);
    bindings.use_placeholder(EVENTS);
    bindings.use_placeholder(SHARED_EVENTS);
    bindings.use_placeholder(MARKS);
    bindings.use_placeholder(TURNS);
    bindings.use_placeholder(QUEUES);
    bindings.use_placeholder(REPORTS);
    bindings.use_placeholder(THROTTLES);
    bindings.use_placeholder(SHARED);
    bindings.use_placeholder(RETURN_PATHS);
    bindings.use_placeholder(ROUTE_CLASSES);
    bindings.use_placeholder(BUCKETS);
    bindings.use_placeholder(SOCKETS);
    if with_real_buckets {
        bindings.bind(BUCKETS, kernel.pins.open_map(BUCKETS)?);
    }
    if let Ok(sockets) = bpf::open_pin(&kernel.pins.sockets_of(interface)) {
        bindings.bind(SOCKETS, sockets);
    }
    bindings.use_placeholder(CHALLENGES);
    Sources::bind_for_reading(&kernel.pins, bindings);
    Flows::bind_for_reading(&kernel.pins, bindings);
    Ok(())
}
