//! Sets of addresses, and the sources that fill them: files, feeds, other tools and the fleet.

mod allow_lists;
mod crowdsec;
mod downloads;
mod entries;
mod fail2ban;
mod feeds;
mod fleet;
mod holders;
mod loads;
