//! Runs xdpd in private namespaces, for the kernel tests, the demo and the benchmarks.
//!
//! Nothing here touches the machine's own interfaces, settings or pins. It all needs root.

pub mod attack;
mod background;
pub mod certificates;
pub mod classbench;
mod daemon;
pub mod fleet;
pub mod frame;
mod kernel_objects;
pub mod marks;
mod netstat;
mod network;
pub mod reference;
mod scale;
mod shell;
mod sys;
mod traffic;
mod web;

pub use background::Background;
pub use daemon::{Daemon, Metrics, binary};
pub use netstat::kernel_counter;
pub use network::{Lab, Namespace, Peer};
pub use scale::{scaled, test_data};
pub use shell::{Ran, eventually, run, try_run, within};
pub use sys::{Program, array_contents, detach_link, first_value, outrank_other_tasks};
pub use traffic::{Wire, pin_thread, pin_to_cpu};
pub use web::Web;
