//! Experiments that send real traffic over veth, and measure rates and the effect on clients.

pub mod cookies;
pub mod dropping;
pub mod guarding;
pub mod networks;
pub mod redirecting;
