//! What the tests with real programs share.

pub mod clients;
pub mod debian;
pub mod delay_line;
pub mod flood;
pub mod site;
