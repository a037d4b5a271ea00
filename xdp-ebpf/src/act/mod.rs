//! Carries out the actions that let a packet go on.

mod admit;
mod choose;
mod dispatch;
mod rewrite;
mod route;

pub use dispatch::carry_out;
