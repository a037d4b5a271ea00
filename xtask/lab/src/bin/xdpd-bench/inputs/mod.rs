//! Generates the policies, lists and frames that the experiments use.

// Some of these constants are used only by the eBPF driver program.
#[allow(dead_code)]
#[path = "../../../../../../xdp-ebpf/baselines/layout.rs"]
pub mod layout;
pub mod policies;
pub mod prefixes;
pub mod rules;
pub mod workload;
