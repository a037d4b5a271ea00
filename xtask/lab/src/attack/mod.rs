//! Floods a host that also serves legitimate traffic, and measures how the guard responds.

mod addresses;
mod behind;
mod clients;
mod comparison;
mod crowd;
mod customers;
mod floods;
mod sender;
mod services;
mod task;
mod trial;

pub use addresses::{Family, real_addresses};
pub use behind::{CUSTOMERS, Forwarding};
pub use clients::{Clients, Errand, Tally};
pub use comparison::{Comparison, OVERLOAD_REACTION, Phase, REACTION};
pub use crowd::{Crowd, CrowdPlan, Transport, Turnout, Visits};
pub use customers::{customer, customer6, victim_number};
pub use floods::{Aim, CAPTURES, Flood, GENERATED};
pub use sender::Wave;
pub use services::{Behavior, GAME_PORT, Services, TCP_PORT, TcpService, UDP_PORT, UdpService};
pub use trial::{Outcome, Victim};
