//! `xdpd --cleanup`: takes everything out of the kernel.

use std::path::Path;
use std::task::Poll;

use xdpd_host::{Prober, capabilities, nic};
use xdpd_policy::error::{Kind, Result};

use crate::cli::Cli;
use crate::engine::Nics;
use crate::history;
use crate::logging::say;
use crate::store::{self, Store};

/// A damaged state database must not stop the cleanup, which is the way out of a lockout.
pub fn clean_up(cli: &Cli) -> Result<()> {
    capabilities::require()?;
    let mut prober = Prober::default();
    let host = prober.host().inspect_err(|cause| tracing::warn!("{cause}")).unwrap_or_default();
    for name in xdpd_dataplane::clean_up(&cli.pin_dir, &host)? {
        say(&format!("detached {name}"));
    }
    if store::path_in(&cli.state_dir).exists() {
        match restore_nics(&cli.state_dir, &mut prober) {
            Err(cause) if cause.kind == Kind::Conflict => return Err(cause),
            Err(cause) => tracing::warn!("NIC settings were not put back: {cause}"),
            Ok(()) => {}
        }
    }
    if cli.purge {
        store::purge(&cli.state_dir).and(history::purge(&cli.state_dir))?;
    }
    Ok(())
}

fn restore_nics(state_dir: &Path, prober: &mut Prober) -> Result<()> {
    let mut store = Store::open(state_dir)?;
    let host = prober.host()?;
    let mut nics = Nics::read(&store)?;
    loop {
        let restored = nics.restore_others(&nic::Wanted::default(), &host, prober, &mut store);
        if let Poll::Ready(outcome) = restored {
            return outcome;
        }
    }
}
