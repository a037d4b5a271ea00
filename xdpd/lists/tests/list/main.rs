//! Tests the list reader through its public API.

mod ansi;
mod archives;
mod block;
mod databases;
mod faults;
mod firewalls;
mod json;
mod prefix;
mod rows;
mod tables;
mod transport;
mod words;

use xdpd_lists::{Asn, Country, Options, Prefix, Summary};

fn load(input: impl AsRef<[u8]>, options: &Options) -> Result<(String, Summary), String> {
    let earlier = Prefix::everything(xdpd_lists::Family::V6);
    let mut out = vec![earlier];
    match xdpd_lists::read(input.as_ref(), options, &mut out) {
        Ok(summary) => {
            assert_eq!((out[0], summary.entries), (earlier, out.len() as u64 - 1));
            Ok((joined(out.drain(1..)), summary))
        }
        Err(error) => {
            assert_eq!(out, [earlier]);
            Err(error.to_string())
        }
    }
}

fn joined(prefixes: impl Iterator<Item = Prefix>) -> String {
    prefixes.map(|prefix| prefix.to_string()).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn entries(input: impl AsRef<[u8]>) -> String {
    load(input, &Options::default()).unwrap().0
}

/// Returns the error for a list that `skip_invalid` would load, without the hint at that option.
#[track_caller]
fn bad_line(input: impl AsRef<[u8]>) -> String {
    let message = load(input, &Options::default()).unwrap_err();
    let hint = "; --skip-invalid (skip_invalid = true in the config) loads the rest";
    message.strip_suffix(hint).unwrap_or_else(|| panic!("not a bad line: {message}")).to_owned()
}

/// Returns the error for a list with no good entry, and checks that it does not suggest skipping.
#[track_caller]
fn only_bad_lines(input: impl AsRef<[u8]>) -> String {
    let message = load(input, &Options::default()).unwrap_err();
    assert!(!message.contains("--skip-invalid"), "{message}");
    message
}

/// Returns the error for a list that is refused even with `skip_invalid`.
#[track_caller]
fn refusal(input: impl AsRef<[u8]>) -> String {
    load(input, &skipping()).unwrap_err()
}

/// Builds options from text like `format=words countries=NZ,AU`.
fn options(flags: &str) -> Options {
    let mut options = Options::default();
    for (key, value) in flags.split_whitespace().filter_map(|flag| flag.split_once('=')) {
        match key {
            "format" => options.format = value.parse().unwrap(),
            "column" => options.column = Some(value.parse().unwrap()),
            "countries" => {
                options.countries.extend(value.split(',').flat_map(str::parse::<Country>))
            }
            _ => options.asns.extend(value.split(',').flat_map(str::parse::<Asn>)),
        }
    }
    options
}

#[track_caller]
fn with(flags: &str, input: impl AsRef<[u8]>) -> String {
    load(input, &options(flags)).unwrap().0
}

#[track_caller]
fn refused_with(flags: &str, input: impl AsRef<[u8]>, cause: &str) {
    let message = load(input, &options(flags)).unwrap_err();
    assert!(message.contains(cause), "{message}");
}

fn warnings_with(flags: &str, input: impl AsRef<[u8]>) -> Vec<String> {
    load(input, &options(flags)).unwrap().1.warnings
}

fn skipping() -> Options {
    Options { skip_invalid: true, ..Options::default() }
}

fn lenient() -> Options {
    Options { allow_empty: true, ..skipping() }
}

const NOT_IPV4: &str = "is not an address: IPv4 takes four numbers from 0 to 255, like 192.0.2.1";
