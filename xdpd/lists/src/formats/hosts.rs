//! Recognises a hosts file, which lists names to block and must not load as addresses.

use std::net::IpAddr;

use crate::error::{Error, Result, quote};
use crate::values::address;

#[derive(Default)]
pub(crate) struct HostsRows {
    /// The number of rows like `0.0.0.0 ads.example`, and the line and name of the first.
    blocked_names: usize,
    first: Option<(u64, String)>,
    /// The number of rows with a loopback, multicast or similar address, usual in a hosts file.
    non_host_addresses: usize,
}

impl HostsRows {
    /// Counts one row. `rest` are the words after the row's address.
    pub(crate) fn observe<'a>(
        &mut self,
        line: u64,
        address: &str,
        mut rest: impl Iterator<Item = &'a str>,
    ) {
        let Some(address) = address::parse(address).map(|host| host.address()) else { return };
        let (is_sink, is_group) = match address {
            IpAddr::V4(v4) => (matches!(v4.octets()[0], 0 | 127), v4.is_broadcast()),
            IpAddr::V6(v6) => (v6.to_bits() <= 1, v6.octets()[0] >= 0xFE),
        };
        self.non_host_addresses += usize::from(is_sink || is_group);
        let is_name = |word: &&str| {
            word.rsplit('.').next().is_some_and(|top| top.starts_with(char::is_alphabetic))
                && !word.contains("localhost")
                && !word.contains("loopback")
        };
        if let Some(name) = is_sink.then(|| rest.find(is_name)).flatten() {
            self.blocked_names += 1;
            self.first.get_or_insert_with(|| (line, quote(name)));
        }
    }

    /// Refuses the list as a hosts file if it has more blocked names than real addresses.
    pub(crate) fn check(self, entries: usize) -> Result {
        let real_addresses = entries.saturating_sub(self.non_host_addresses);
        let Some((line, name)) = self.first.filter(|_| self.blocked_names > real_addresses) else {
            return Ok(());
        };
        let cause = "this is a list of names, and xdpd takes addresses";
        Err(Error::at(line, format!("{name} is blocked as in a hosts file: {cause}")))
    }
}
