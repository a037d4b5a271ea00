//! What is stored beside the policy, one table to a file. None of it has a revision or is rolled back.

mod attacks;
mod bookmarks;
mod last_runs;
mod nic_settings;
