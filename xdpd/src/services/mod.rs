//! The background services. They read the engine's snapshots, and propose changes to it.
//!
//! To add one, implement [`Service`] in a module here, and give it a line in `services!` below.

mod balancer;
mod edits;
mod events;
pub mod feeds;
mod fleet;
pub mod guard;
pub mod known_sources;
mod reload;
mod routes;
pub mod sampling;
mod sflow;
pub mod supervisor;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tokio::signal::unix::Signal;
use xdpd_policy::error::Result;
use xdpd_proto::v1::Status;

use crate::config::Source;
use crate::engine::{Handle, Snapshot};
use crate::transport::tls::TlsListener;
use supervisor::{Service, supervise};

macro_rules! services {
    (|$($input:ident: $Input:ty),+| $($name:ident: $Service:ty = $open:expr;)+) => {
        pub struct Services {
            $(pub $name: Arc<$Service>,)+
        }

        impl Services {
            /// Lets each service read its stored state, but does not run any yet. Blocks.
            pub fn open($($input: $Input),+) -> Result<Self> {
                $(let $name = Arc::new($open);)+
                Ok(Self { $($name),+ })
            }

            pub fn start(&self, engine: &Handle) {
                $(supervise(self.$name.clone(), engine.snapshots());)+
            }

            pub fn add_to_status(&self, snapshot: &Snapshot, status: &mut Status) {
                $(self.$name.add_to_status(snapshot, status);)+
            }
        }
    };
}

// A service may use those above it. The status lists their problems and notes in this order.
services! {
    |engine: &Handle, remote: &TlsListener, source: Source, hangups: Signal|
    route_summary: routes::RouteSummary = routes::RouteSummary(engine.clone());
    cookie_routes: routes::CookieRoutes = routes::CookieRoutes(engine.clone());
    balancer: balancer::Balancer = balancer::Balancer::open(engine)?;
    events: events::Events = events::Events::new(engine);
    sampling: sampling::Sampling = sampling::Sampling::new(engine);
    known_sources: known_sources::KnownSources = known_sources::KnownSources::new(engine);
    attack_records: guard::Records = guard::Records::new(engine.snapshot().view.sources_file().with_file_name("attacks"));
    guard: guard::Guard = guard::Guard::open(engine, &sampling, &known_sources, &attack_records);
    sflow: sflow::Sflow = sflow::Sflow::new(engine, &sampling);
    feeds: feeds::Feeds = feeds::Feeds::open(engine);
    fleet: fleet::Fleet = fleet::Fleet::open(engine);
    reloader: reload::Reloader = reload::Reloader::open(engine, &feeds, remote, source, hangups);
}
