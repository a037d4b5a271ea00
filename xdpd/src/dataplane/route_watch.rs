//! A thread that, while a policy routes, makes up for two things that a route lookup leaves out.
//!
//! It keeps the routes' MTUs in a map. And the kernel probes a stale neighbour only when it sends to it
//! itself, so `route` would go on sending to a MAC address that has changed: this asks for the probe.

use std::io;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use xdpd_abi::ledger::{RouteMtus, next_hop_flag};
use xdpd_policy::error::{Context, Result};

use super::ledger::Ledger;
use crate::host::neighbors;
use crate::host::route_mtus::{self, Change, RouteMtu, RouteNews};

const ROUND: Duration = Duration::from_secs(2);

/// Unpark it when the map of routes gets entries.
pub fn spawn(ledger: &Arc<Ledger>) -> Result<Thread> {
    let ledger = Arc::downgrade(ledger);
    let run = move || {
        let mut last_failure = None;
        while let Some(outcome) = ledger.upgrade().map(|ledger| watch(&ledger)) {
            match outcome.map_err(|cause| cause.to_string()) {
                Ok(()) => thread::park(),
                Err(cause) => {
                    if last_failure.replace(cause.clone()).as_ref() != Some(&cause) {
                        tracing::warn!("cannot follow the routes and their next hops: {cause}");
                    }
                    thread::sleep(ROUND);
                }
            }
        }
    };
    let started = thread::Builder::new().name("routes".into()).spawn(run);
    started.map(|it| it.thread().clone()).context("cannot start a thread")
}

/// Returns once no policy routes.
fn watch(ledger: &Ledger) -> io::Result<()> {
    let (mut news, mut mtus, mut is_stale) = (None, [0; _], true);
    while !ledger.routes.keys()?.is_empty() {
        let news = match &news {
            Some(news) => news,
            None => news.insert(RouteNews::subscribe()?),
        };
        let start = Instant::now();
        if std::mem::take(&mut is_stale) {
            mtus = [u16::MAX; _];
            route_mtus::read_all(|route| lower(&mut mtus, route))?;
            ledger.route_mtus.set(0, &[mtus])?;
        }
        // However the routes churn, reading them all takes a tenth of the time at most.
        let end = start + ROUND.max(10 * start.elapsed());
        probe_next_hops(ledger)?;
        while let Some(left) =
            end.checked_duration_since(Instant::now()).filter(|it| it.as_millis() > 0)
        {
            match news.next(left) {
                Change::None => {}
                Change::Unknown => is_stale = true,
                Change::Added(route) => {
                    lower(&mut mtus, route);
                    ledger.route_mtus.set(0, &[mtus])?;
                }
            }
        }
    }
    ledger.route_mtus.set(0, &[])
}

fn lower(mtus: &mut RouteMtus, RouteMtu { device, mtu }: RouteMtu) {
    let (count, mtu) = (mtus.len(), mtu.try_into().unwrap_or(u16::MAX));
    let places = device.map(|index| index as usize % count).map_or(0..count, |at| at..at + 1);
    mtus[places].iter_mut().for_each(|least| *least = mtu.min(*least));
}

fn probe_next_hops(ledger: &Ledger) -> io::Result<()> {
    let Some(flags) = ledger.next_hops.get(0)?.filter(|flags| flags.contains(&1)) else {
        return Ok(());
    };
    ledger.next_hops.set(0, &[])?;
    neighbors::probe_stale(|[_, _, end @ ..]| flags[next_hop_flag(u32::from_ne_bytes(end))] != 0)
}
