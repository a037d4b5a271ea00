//! The engine's thread, its queue of jobs, and the handle through which other threads reach it.

mod bulk;
mod handle;
mod thread;
mod turns;

pub use handle::Handle;
