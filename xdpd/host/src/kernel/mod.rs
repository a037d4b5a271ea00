//! Reads facts about the kernel and this process from /proc and /sys.

pub mod capabilities;
pub mod counters;
pub mod preemption;
pub mod sysctls;
pub mod system;
