//! Floods a host that also serves legitimate traffic, and measures how the guard responds.

mod clients;
mod floods;
mod trial;

pub use clients::{Clients, Errand, Services, TCP_PORT, Tally, UDP_PORT};
pub use floods::{Aim, CAPTURES, Flood, GENERATED};
pub use trial::{Outcome, Victim};
