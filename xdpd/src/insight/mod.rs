//! Answers an operator's questions about the datapath. Nothing here changes the policy.

pub mod capture;
pub mod explain;
pub mod frames;
pub mod profile;
pub mod records;
