//! Keeps the programs' copies of the host's routes up to date, while a policy needs them.

use std::sync::Arc;

use xdpd_policy::error::{Context, Result};

use super::supervisor::{Service, on_thread};
use crate::engine::{Handle, Snapshot};

/// The routes for the `route` action.
pub struct RouteSummary(pub Handle);

impl Service for RouteSummary {
    const NAME: &str = "routes";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        snapshot.view.has_routes
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        let follow = |this: &Self| {
            let ledger = this.0.snapshot().view.ledger.clone();
            xdpd_dataplane::follow_route_summary(&ledger, || this.is_wanted(&this.0.snapshot()))
                .context("cannot follow the routes and their next hops")
        };
        on_thread(self, follow).await
    }
}

/// The routes for SYN cookies.
pub struct CookieRoutes(pub Handle);

impl Service for CookieRoutes {
    const NAME: &str = "cookie-routes";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        snapshot.view.return_paths.is_some()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        let follow = |this: &Self| {
            let Some(paths) = this.0.snapshot().view.return_paths.clone() else { return Ok(()) };
            paths
                .follow_routes(|| this.is_wanted(&this.0.snapshot()))
                .context("cannot follow the routes, so the kernel answers every SYN")
        };
        on_thread(self, follow).await
    }
}
