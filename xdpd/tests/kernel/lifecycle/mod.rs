//! Starting, reloading, failing and restarting the daemon.

mod changes;
mod clock;
mod confirm;
mod includes;
mod large_configs;
pub mod no_gap;
mod old_pins;
mod outages;
pub mod startup;
pub mod state;
