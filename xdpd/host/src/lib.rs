//! Inspects the machine that xdpd runs on, and changes the settings of its NICs.
//!
//! A [`Prober`] takes a snapshot called a [`Host`], and most decisions are methods of `Host`.

mod devices;
mod kernel;
mod native;
mod netlink;
pub mod nic;
mod prober;
mod sys;

pub use devices::{Device, Host, drivers, recorded, topology};
pub use kernel::system::{epoch, namespace_inode, online_cpus, possible_cpus};
pub use kernel::{capabilities, counters, preemption, sysctls};
pub use native::last_run::{Fallback, LastRun, LastRuns};
pub use native::obstacles;
pub use netlink::{conntrack, destinations, filters, ipsec, nat, neighbors, routes, sockets};
pub use netlink::{links::set_mtu, news::News};
pub use prober::Prober;
pub use sys::{ethtool, memory};
