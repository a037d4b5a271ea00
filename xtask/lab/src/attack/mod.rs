//! Floods at a host that has real work to do, and what the guard makes of them.

mod clients;
mod floods;
mod trial;

pub use clients::{Clients, Errand, Services, TCP_PORT, Tally, UDP_PORT};
pub use floods::{Aim, CAPTURES, Flood, GENERATED};
pub use trial::{Outcome, Victim};
