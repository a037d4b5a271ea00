//! The tables with which the program finds the rules that match a packet.

pub mod class_rows;
pub mod fields;
pub mod order;
mod ranges;
pub mod rows;
