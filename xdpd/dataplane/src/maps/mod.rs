//! Creates, pins and binds maps as the table in [`xdpd_abi::maps`] describes them.

pub mod bindings;
pub mod create;
pub mod grace;
pub mod pins;
pub mod ring;
