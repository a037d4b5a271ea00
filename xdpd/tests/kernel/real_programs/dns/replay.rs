//! The clients of a real DNS server, replayed during a flood of forged copies of their queries.

use std::collections::HashMap;
use std::fs::File;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use pcap_file::pcap::PcapReader;
use xdpd_lab::test_data;

use super::messages::{ask_over_tcp, ask_over_udp, query};
use super::servers::{Nsd, SERVER};
use crate::real_programs::harness::clients::{client_address, crowd};
use crate::real_programs::harness::flood::{Flood, datagram};
use crate::real_programs::harness::site::{Guard, OFF_THEN_ON, Site};

const SERVER6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0x2001, 0xDB8, 0, 0, 0, 0, 0, 1)), 53);
/// How long each half of the queries takes to replay.
const HALF: Duration = Duration::from_secs(4);
/// A source that has asked for this long is sure to be known. The guard needs 2 seconds.
const KNOWN_AFTER: Duration = Duration::from_millis(2500);
const RETRY_AFTER: Duration = Duration::from_millis(400);

struct Query {
    source: IpAddr,
    message: Vec<u8>,
}

fn read_capture(path: PathBuf) -> Vec<Query> {
    let (mut reader, mut queries) = (PcapReader::new(File::open(path).unwrap()).unwrap(), vec![]);
    while let Some(record) = reader.next_packet() {
        let record = record.unwrap();
        let packet = SlicedPacket::from_ethernet(record.data()).unwrap();
        let source = match packet.net {
            Some(NetSlice::Ipv4(ip)) => ip.header().source_addr().into(),
            Some(NetSlice::Ipv6(ip)) => ip.header().source_addr().into(),
            _ => panic!("the capture has a frame that is not IP"),
        };
        let Some(TransportSlice::Udp(udp)) = packet.transport else {
            panic!("the capture has a packet that is not UDP");
        };
        queries.push(Query { source, message: udp.payload().to_vec() });
    }
    queries
}

/// Queries from about 2,000 sources. As at a real server, a few ask often and most ask seldom.
fn generate_queries() -> Vec<Query> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut source = || client_address((random.f64().powi(3) * 2500.0) as usize);
    (0..10_000).map(|_| Query { source: source(), message: query() }).collect()
}

/// Asks as a resolver does: again after a timeout, and over TCP after a truncated answer. Returns
/// the number of the try that got a whole answer, or `None` after three.
fn tries_needed(Query { source, message }: &Query) -> Option<u8> {
    let server = if source.is_ipv4() { SERVER } else { SERVER6 };
    let mut uses_tcp = false;
    (1..=3).find(|_| {
        let answer = match uses_tcp {
            true => ask_over_tcp(*source, server, message),
            false => ask_over_udp(*source, server, message, RETRY_AFTER),
        };
        uses_tcp = answer.as_ref().is_ok_and(|answer| answer.is_truncated());
        answer.is_ok() && !uses_tcp
    })
}

fn replay(site: &Site, queries: &[Query]) -> Vec<Option<u8>> {
    site.internet().inside(|| crowd(0..queries.len(), HALF, |index| tries_needed(&queries[index])))
}

/// For each source, the time from its first query to its last in a replay.
fn times_in_use(queries: &[Query]) -> HashMap<IpAddr, Duration> {
    let (mut firsts, mut times) = (HashMap::new(), HashMap::new());
    for (index, query) in queries.iter().enumerate() {
        let first = *firsts.entry(query.source).or_insert(index);
        times.insert(query.source, HALF.mul_f64((index - first) as f64 / queries.len() as f64));
    }
    times
}

fn percent_within(tries: u8, outcomes: &[Option<u8>]) -> f64 {
    assert!(outcomes.len() > 1000, "{} queries are too few to judge by", outcomes.len());
    let answered = outcomes.iter().flatten().filter(|needed| **needed <= tries).count();
    100.0 * answered as f64 / outcomes.len() as f64
}

#[needs(host_tools, idle_cpus)]
#[test]
fn real_clients_are_answered_among_forged_copies_of_their_queries() {
    let queries = test_data("clients/dns-queries.pcap").map_or_else(generate_queries, read_capture);
    let (calm_half, flooded_half) = queries.split_at(queries.len() / 2);
    let times = times_in_use(calm_half);
    let copy = |source| datagram(source, 53, fastrand::choice(&queries).unwrap().message.clone());
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, "");
        let _nsd = Nsd::start(&site);
        let calm = percent_within(3, &replay(&site, calm_half));
        assert_eq!(calm, 100.0, "queries went unanswered without a flood");
        site.assert_untouched();

        let (flood, outcomes) = Flood::during(&site, copy, || replay(&site, flooded_half));
        let (mut known, mut new) = (Vec::new(), Vec::new());
        for (query, outcome) in flooded_half.iter().zip(outcomes) {
            let is_known = times.get(&query.source).is_some_and(|time| *time >= KNOWN_AFTER);
            if is_known { &mut known } else { &mut new }.push(outcome);
        }
        let (at_once, in_the_end) = (percent_within(1, &known), percent_within(3, &new));
        println!(
            "{guard:?}: known clients got {at_once:.2}% of {} answers at the first try, \
             and new ones {in_the_end:.2}% of {} within three tries",
            known.len(),
            new.len()
        );
        flood.assert_stopped_only_by(guard);
        assert!(in_the_end >= 99.0);
        if guard == Guard::Enforce {
            assert!(at_once >= 99.9);
            site.assert_attack("198.18.0.1", "forged");
        }
    }
}
