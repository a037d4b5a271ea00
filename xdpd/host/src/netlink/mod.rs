//! Queries the kernel over netlink, with a file for each kind of object.

pub mod conntrack;
pub mod destinations;
pub mod features;
pub mod filters;
pub mod ipsec;
pub mod links;
pub mod nat;
pub mod neighbors;
pub mod news;
pub mod routes;
mod socket;
pub mod sockets;
