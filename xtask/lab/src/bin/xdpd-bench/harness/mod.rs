//! Loads and times programs, starts daemons and sends traffic for the experiments.

pub mod driver;
pub mod flood;
pub mod nft;
pub mod subject;
pub mod sys;
pub mod usage;
