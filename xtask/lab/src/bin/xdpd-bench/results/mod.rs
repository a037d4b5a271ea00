//! Turns measurements into statistics, tables and plots, and writes them out.

pub mod figure;
pub mod output;
pub mod plot;
pub mod report;
