//! Makes up for what `bpf_fib_lookup` leaves out, while a policy has `route`.
//!
//! The lookup ignores most routes' MTUs and does not recognise local addresses, so this module
//! keeps a summary of those MTUs and addresses in a map. It also asks the kernel to probe the
//! neighbours that the `route` action has used. The kernel probes a stale neighbour only for its
//! own packets, so `route` would otherwise keep using an outdated MAC address.

use std::io;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use xdpd_abi::ledger::{RouteSummary, next_hop_flag};

use crate::resources::ledger::Ledger;
use xdpd_host::neighbors;
use xdpd_host::routes::{self, Change, Route, RouteNews};

const INTERVAL: Duration = Duration::from_secs(2);

/// Keeps the summary up to date until `is_wanted` returns false.
pub fn follow_route_summary(ledger: &Ledger, is_wanted: impl Fn() -> bool) -> io::Result<()> {
    let (mut news, mut summary, mut is_stale) = (None, RouteSummary::zeroed(), true);
    while is_wanted() {
        let news = match &news {
            Some(news) => news,
            None => news.insert(RouteNews::subscribe()?),
        };
        let start = Instant::now();
        if std::mem::take(&mut is_stale) {
            summary = RouteSummary { mtus: [u16::MAX; _], foreign: [u8::MAX; _] };
            routes::read_all(|route| note(&mut summary, route))?;
            ledger.route_summary.set(0, &[summary])?;
        }
        // However often the routes change, reading them takes at most a tenth of the time.
        let end = start + INTERVAL.max(10 * start.elapsed());
        probe_next_hops(ledger)?;
        while let Some(left) = end.checked_duration_since(Instant::now())
            && left.as_millis() > 0
        {
            match news.next(left) {
                Change::None => {}
                Change::Unknown => is_stale = true,
                Change::Added(route) => {
                    note(&mut summary, route);
                    ledger.route_summary.set(0, &[summary])?;
                }
            }
        }
    }
    ledger.route_summary.set(0, &[])
}

fn note(summary: &mut RouteSummary, route: Route) {
    match route {
        Route::WithMtu { device, mtu } => {
            let (count, mtu) = (summary.mtus.len(), mtu.try_into().unwrap_or(u16::MAX));
            let places =
                device.map(|index| index as usize % count).map_or(0..count, |at| at..at + 1);
            summary.mtus[places].iter_mut().for_each(|least| *least = mtu.min(*least));
        }
        Route::Local(first, last) => {
            for network in first >> 16..=last >> 16 {
                summary.foreign[network as usize / 8] &= !(1 << (network % 8));
            }
        }
    }
}

fn probe_next_hops(ledger: &Ledger) -> io::Result<()> {
    let Some(flags) = ledger.next_hops.get(0)?.filter(|flags| flags.contains(&1)) else {
        return Ok(());
    };
    ledger.next_hops.set(0, &[])?;
    neighbors::probe_stale(|[_, _, end @ ..]| flags[next_hop_flag(u32::from_ne_bytes(end))] != 0)
}
