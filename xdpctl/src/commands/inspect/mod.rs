//! The commands that look into the datapath and its traffic.

pub mod capture;
pub mod doctor;
pub mod explain;
pub mod profile;
pub mod traffic;
