//! Runs xdpd in private namespaces, for the kernel tests, the demo and the benchmarks.
//!
//! Nothing here touches the machine's own interfaces, settings or pins. It all needs root.

pub mod attack;
pub mod certificates;
pub mod classbench;
mod daemon;
pub mod fleet;
pub mod frame;
mod kernel_objects;
pub mod marks;
mod network;
mod os;
pub mod reference;
mod scale;
mod traffic;
mod web;

pub use daemon::{Daemon, Metrics, binary};
pub use network::{Lab, Namespace, Peer};
pub use os::background::Background;
pub use os::netstat::kernel_counter;
pub use os::shell::{Ran, eventually, run, try_run, within};
pub use os::sys::{Program, array_contents, detach_link, first_value, use_real_time_priority};
pub use scale::{scaled, test_data};
pub use traffic::{Wire, pin_thread, pin_to_cpu};
pub use web::Web;
