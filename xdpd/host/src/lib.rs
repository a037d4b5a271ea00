//! The machine as it is now: its network devices, its CPUs and the daemon's privileges.

pub mod capabilities;
pub mod conntrack;
pub mod destinations;
mod devices;
pub mod drivers;
mod egress;
mod features;
pub mod filters;
pub mod ipsec;
mod last_run;
mod names;
pub mod neighbors;
mod netlink;
mod news;
pub mod nic;
pub mod obstacles;
pub mod preemption;
mod prober;
pub mod recorded;
pub mod routes;
mod rtnetlink;
mod setup;
mod sys;
pub mod sysctls;
mod system;
#[cfg(test)]
mod tests;
pub mod topology;

pub use devices::{Device, Host};
pub use last_run::{Fallback, LastRun, LastRuns};
pub use news::News;
pub use prober::Prober;
pub use rtnetlink::set_mtu;
pub use sys::{ethtool, memory};
pub use system::{epoch, namespace_inode, online_cpus, possible_cpus};
