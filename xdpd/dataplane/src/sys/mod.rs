//! All of this crate's unsafe code, behind safe functions.

#![allow(unsafe_code)]

pub mod bpf;
pub mod mapped;
