//! All of this crate's unsafe code, behind safe functions.

#![allow(unsafe_code)]

pub mod ethtool;
pub mod memory;
