//! Tests that need tools which the guests lack.

mod python;
