//! Finds the SSH session that xdpctl runs in.

use std::net::IpAddr;
use std::os::unix::process::parent_id;
use std::{env, fs};

const VARIABLE: &str = "SSH_CONNECTION";
const MAX_ANCESTORS: usize = 16;

pub struct Session {
    /// The client's address and port, and then the server's.
    pub text: String,
    pub server_port: u16,
}

impl Session {
    /// Reads `SSH_CONNECTION`. sudo and su clear it, so the parent processes are searched too.
    pub fn find() -> Option<Self> {
        let ancestors = std::iter::successors(Some(parent_id()), |&process| parent_of(process));
        let inherited = || ancestors.take(MAX_ANCESTORS).find_map(variable_of);
        Self::parse(&env::var(VARIABLE).ok().or_else(inherited)?)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let mut end = || {
            // A link-local address comes with its zone.
            let address: IpAddr = words.next()?.split('%').next()?.parse().ok()?;
            Some((address, words.next()?.parse::<u16>().ok()?))
        };
        let ((client, client_port), (server, server_port)) = (end()?, end()?);
        Some(Self { text: format!("{client} {client_port} {server} {server_port}"), server_port })
    }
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
        let session = Session::parse("fe80::2%eth0 51234 fe80::1%eth0 2222").unwrap();
        assert_eq!((&*session.text, session.server_port), ("fe80::2 51234 fe80::1 2222", 2222));
        assert!(Session::parse("192.0.2.2 51234").is_none());
        assert!(Session::parse("UNKNOWN 65535 UNKNOWN 65535").is_none());
    }
}
