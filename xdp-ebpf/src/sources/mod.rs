//! Runs the logic of [`xdpd_abi::sources`] on the map `SOURCES`, as packets arrive and leave.

pub mod arriving;
pub mod leaving;
pub mod table;
