//! The eBPF programs against the kernel: the verifier, the JIT, preemption and unusual buffers.

mod big_tcp;
mod ordering;
mod real_time;
mod short_buffers;
mod stack;
mod verifier;
