//! The flags of the commands that change a set's entries.

use std::path::PathBuf;

use clap::Args;
use xdpd_lists::{Asn, Column, Country, Format, Options};

use super::values::Ttl;

#[derive(Args)]
pub struct NewEntries {
    /// Addresses, prefixes or first-last ranges; - reads them from standard input
    #[arg(required = true, value_name = "PREFIX")]
    pub entries: Vec<String>,
    #[command(flatten)]
    pub ttl: Ttl,
    #[command(flatten)]
    pub origin: Origin,
    #[command(flatten)]
    pub scope: Scope,
    /// Accept a prefix wider than /8 (IPv4) or /16 (IPv6); for admins only
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct OldEntries {
    /// The entries, written as they were added; - reads them from standard input
    #[arg(required = true, value_name = "PREFIX")]
    pub entries: Vec<String>,
    /// Remove only this holder's entries, instead of everyone's
    #[arg(long, value_name = "NAME", value_parser = holder)]
    pub by: Option<String>,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Args)]
pub struct Origin {
    /// The entries' holder (operator if left out); an entry stays while anyone holds it
    #[arg(long, value_name = "NAME", value_parser = holder)]
    pub by: Option<String>,
    /// Free text, which `xdpctl why` shows
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub reason: Option<String>,
}

/// Refuses an empty name, so that a script's unset variable does not stand for everyone.
fn holder(text: &str) -> Result<String, &'static str> {
    Some(text.into()).filter(|_| !text.trim().is_empty()).ok_or("give a name")
}

#[derive(Args, Clone, Copy, Default)]
pub struct Scope {
    /// Make the change on every host of the fleet
    #[arg(long)]
    pub fleet: bool,
}

#[derive(Args)]
pub struct LoadArgs {
    pub set: String,
    /// The list files, plain or gzip; - is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub origin: Origin,
    /// Refuse the load if it shrinks the list by more than this fraction, like 0.5
    #[arg(long, value_name = "SHARE")]
    pub max_shrink: Option<f64>,
    /// Accept an entry that covers a large part of the Internet; for admins only
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub reading: Reading,
}

#[derive(Args)]
#[command(next_help_heading = "Reading the lists")]
pub struct Reading {
    /// auto, ranges (start and end in two columns), words (every address on a line), rir (a
    /// registry's statistics) or mmdb (a MaxMind database)
    #[arg(long, default_value = "auto")]
    format: Format,
    /// The column that holds the addresses: its number, counted from 1, or its header
    #[arg(long)]
    column: Option<Column>,
    /// Keep only these countries, like NZ,AU
    #[arg(long, value_name = "CODES", value_delimiter = ',')]
    countries: Vec<Country>,
    /// Keep only these autonomous systems, like 64496,64497
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    asns: Vec<Asn>,
    /// Skip bad lines instead of refusing the list
    #[arg(long)]
    skip_invalid: bool,
    /// Accept a list with no entries
    #[arg(long)]
    allow_empty: bool,
    /// In JSON, take only the values of this key
    #[arg(long, value_name = "KEY")]
    json_field: Option<String>,
}

impl From<Reading> for Options {
    fn from(reading: Reading) -> Self {
        let Reading { format, column, countries, asns, skip_invalid, allow_empty, json_field } =
            reading;
        Self { format, column, countries, asns, skip_invalid, allow_empty, json_field }
    }
}
