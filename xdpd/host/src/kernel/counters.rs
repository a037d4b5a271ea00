//! The network stack's own counts of what it did with packets, for IPv4 and IPv6 together.

use std::collections::HashMap;
use std::fs;

use itertools::Itertools;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// UDP that found no socket.
    pub udp_without_socket: u64,
    /// UDP that found a socket, whether or not its buffer had room.
    pub udp_with_socket: u64,
    pub forwarded: u64,
    pub unknown_protocol: u64,
}

impl Counters {
    /// A count is zero if it cannot be read, as on a kernel without IPv6.
    pub fn read() -> Self {
        let [v4, v6] = ["snmp", "snmp6"]
            .map(|file| fs::read_to_string(format!("/proc/net/{file}")).unwrap_or_default());
        Self::parse(&v4, &v6)
    }

    fn parse(v4: &str, v6: &str) -> Self {
        // IPv4 has a line of names and then a line of values. IPv6 has one name and value a line.
        let of_v4 = v4.lines().tuples().flat_map(|(names, values): (&str, &str)| {
            let (group, names) = names.split_once(": ").unwrap_or_default();
            names
                .split(' ')
                .map(move |name| format!("{group}{name}"))
                .zip(values.split(' ').skip(1))
        });
        let of_v6 = v6.split_whitespace().tuples().map(|(name, value)| (name.to_owned(), value));
        let all: HashMap<_, _> = of_v4.chain(of_v6).collect();
        let sum = |names: &[&str]| {
            names.iter().filter_map(|&name| all.get(name)?.parse::<u64>().ok()).sum()
        };
        Self {
            udp_without_socket: sum(&["UdpNoPorts", "Udp6NoPorts"]),
            udp_with_socket: sum(&[
                "UdpInDatagrams",
                "UdpInErrors",
                "Udp6InDatagrams",
                "Udp6InErrors",
            ]),
            forwarded: sum(&["IpForwDatagrams", "Ip6OutForwDatagrams"]),
            unknown_protocol: sum(&["IpInUnknownProtos", "Ip6InUnknownProtos"]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_families_add_up() {
        let v4 = "Ip: Forwarding ForwDatagrams\nIp: 1 7\nUdp: InDatagrams NoPorts InErrors\nUdp: 10 20 30\n";
        let counters = Counters::parse(v4, "Udp6NoPorts  \t2\nUdp6InErrors \t3\n");
        assert_eq!(
            [counters.udp_without_socket, counters.udp_with_socket, counters.forwarded],
            [22, 43, 7]
        );
    }
}
