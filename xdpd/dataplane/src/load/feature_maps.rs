//! Binds the maps that each feature needs. A large map is not created until a policy needs it.

use xdpd_abi::maps::*;
use xdpd_abi::settings::Uses;
use xdpd_policy::DeviceName;
use xdpd_policy::error::Result;

use super::kernel::Kernel;
use crate::maps::bindings::Bindings;
use crate::resources::flows::Flows;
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
    if uses.has_state() {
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
    let placeholders = [
        OUTCOMES.untyped(),
        RULE_TRAFFIC.untyped(),
        RULE_LIMITED.untyped(),
        EVENTS.untyped(),
        SHARED_EVENTS.untyped(),
        MARKS.untyped(),
        TURNS.untyped(),
        QUEUES.untyped(),
        REPORTS.untyped(),
        THROTTLES.untyped(),
        SHARED.untyped(),
        RETURN_PATHS.untyped(),
        ROUTE_CLASSES.untyped(),
        BUCKETS.untyped(),
        SOCKETS.untyped(),
    ];
    placeholders.into_iter().for_each(|spec| bindings.use_placeholder(spec));
    if with_real_buckets {
        bindings.bind(BUCKETS, kernel.pins.open_map(BUCKETS)?);
    }
    if let Ok(sockets) = bpf::open_pin(&kernel.pins.sockets_of(interface)) {
        bindings.bind(SOCKETS, sockets);
    }
    Flows::bind_for_reading(&kernel.pins, bindings);
    Ok(())
}
