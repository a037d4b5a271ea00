//! Tells a hosts file, which blocks names by sending them nowhere, from a list of addresses.

use std::net::IpAddr;

use crate::address;
use crate::error::{Error, quote};

#[derive(Default)]
pub(crate) struct HostsRows {
    /// Those like `0.0.0.0 ads.example`, and the first of them.
    blocked_names: usize,
    first: Option<(u64, String)>,
    /// Those with an address that no host on a network has, as every hosts file starts with.
    without_host: usize,
}

impl HostsRows {
    /// `rest` are the words after the row's address.
    pub(crate) fn see<'a>(
        &mut self,
        line: u64,
        address: &str,
        mut rest: impl Iterator<Item = &'a str>,
    ) {
        let Some(address) = address::parse(address).map(|it| it.address()) else { return };
        let (is_sink, is_group) = match address {
            IpAddr::V4(v4) => (matches!(v4.octets()[0], 0 | 127), v4.is_broadcast()),
            IpAddr::V6(v6) => (v6.to_bits() <= 1, v6.octets()[0] >= 0xFE),
        };
        self.without_host += usize::from(is_sink || is_group);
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

    /// Refuses a list that blocks more names than it has real addresses among its `entries`.
    pub(crate) fn check(self, entries: usize) -> Result<(), Error> {
        match self.first.filter(|_| self.blocked_names > entries.saturating_sub(self.without_host))
        {
            Some((line, name)) => Err(Error::at(
                line,
                format!(
                    "{name} is blocked as in a hosts file: this is a list of names, and xdpd takes addresses"
                ),
            )),
            None => Ok(()),
        }
    }
}
