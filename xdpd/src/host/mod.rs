//! The machine as it is now: its network devices, its CPUs and the daemon's privileges.

pub mod capabilities;
mod devices;
mod features;
mod names;
mod netlink;
mod news;
pub mod nic;
mod prober;
mod rtnetlink;
mod system;
pub mod topology;

pub use devices::{Device, Host};
pub use news::News;
pub use prober::Prober;
pub use system::{epoch, namespace_inode, online_cpus, possible_cpus};
