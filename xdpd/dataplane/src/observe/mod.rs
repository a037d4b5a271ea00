//! Copies packets out of the datapath for `xdpctl capture`.

mod filters;
mod taps;

pub use filters::Filter;
pub use taps::{Observer, OpenTap};
