//! What is stored beside the policy, one table to a file. A rollback leaves these alone.

mod attacks;
mod bookmarks;
mod last_runs;
mod nic_settings;
