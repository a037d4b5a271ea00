//! Finds the SSH session that xdpctl runs in.

use std::os::unix::process::parent_id;
use std::{env, fs};

use itertools::Itertools;
use xdpd_policy::Session;

const VARIABLE: &str = "SSH_CONNECTION";
const MAX_ANCESTORS: usize = 16;

/// Reads `SSH_CONNECTION`. sudo and su clear it, so the parent processes are searched too.
pub fn session() -> Option<Session> {
    let ancestors = std::iter::successors(Some(parent_id()), |&process| parent_of(process));
    let inherited = || ancestors.take(MAX_ANCESTORS).find_map(variable_of);
    parse(&env::var(VARIABLE).ok().or_else(inherited)?)
}

/// Parses a session, ignoring the zone (`%eth0`) of a link-local address.
fn parse(text: &str) -> Option<Session> {
    text.split_whitespace().filter_map(|word| word.split('%').next()).join(" ").parse().ok()
}

fn parent_of(process: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

fn variable_of(process: u32) -> Option<String> {
    let environment = fs::read(format!("/proc/{process}/environ")).ok()?;
    let value = |pair: &str| Some(pair.strip_prefix(VARIABLE)?.strip_prefix('=')?.to_owned());
    String::from_utf8_lossy(&environment).split('\0').find_map(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_has_two_addresses_and_two_ports() {
        let session = parse("fe80::2%eth0 51234 fe80::1%eth0 2222").unwrap();
        assert_eq!(session.to_string(), "fe80::2 51234 fe80::1 2222");
        assert!(parse("192.0.2.2 51234").is_none());
        assert!(parse("UNKNOWN 65535 UNKNOWN 65535").is_none());
    }
}
