//! Rules that challenge DNS clients, with no flood.

use std::io;
use std::time::Duration;

use xdpd_lab::kernel_counter;

use super::messages::{Answer, ask_over_udp, plain_query, query};
use super::servers::{Nsd, Resolver, SERVER, start_server_without_tcp};
use crate::real_programs::harness::clients::client_address;
use crate::real_programs::harness::site::{Guard, Site};

const DNS_RULE: &str = "[[rules]]\nname = 'dns'\nproto = 'udp'\ndport = 53\n";
const NAMES: usize = 10;

/// Sends one query from a client that does not try again by itself.
fn ask(site: &Site, client: usize, query: &[u8]) -> io::Result<Answer> {
    let timeout = Duration::from_secs(1);
    site.internet().inside(|| ask_over_udp(client_address(client), SERVER, query, timeout))
}

#[track_caller]
fn assert_truncated(site: &Site, client: usize, query: &[u8]) {
    let answer = ask(site, client, query).expect("no answer came");
    println!("A query of {} bytes drew an answer of {}", query.len(), answer.0.len());
    assert!(answer.is_truncated(), "{answer:?}");
    assert!(answer.0.len() <= query.len(), "{answer:?} is larger than {query:?}");
}

/// Has a resolver look up some names one by one. Returns how many TCP connections that took.
#[track_caller]
fn connections_to_resolve(resolver: &Resolver<'_>) -> u64 {
    let before = kernel_counter("TcpPassiveOpens");
    for _ in 0..NAMES {
        assert_eq!(resolver.resolve(1, Duration::ZERO), 1, "Unbound did not resolve a name");
    }
    let connections = kernel_counter("TcpPassiveOpens") - before;
    println!("Unbound resolved {NAMES} names with {connections} TCP connections");
    connections
}

#[needs(host_tools)]
#[test]
fn a_query_over_the_limit_is_truncated_and_unbound_asks_over_tcp() {
    let limit =
        "action = 'pass'\nlimit = { rate = '3/h', burst = 3, per = 'src', over = 'challenge' }";
    let site = Site::start(Guard::Enforce, &format!("{DNS_RULE}{limit}"));
    let _nsd = Nsd::start(&site);
    for (client, query) in [(10, plain_query()), (11, query())] {
        (0..3).for_each(|_| assert!(ask(&site, client, &query).unwrap().has_address()));
        assert_truncated(&site, client, &query);
    }
    assert!(connections_to_resolve(&Resolver::start(&site, 1)) > 0);
}

#[needs(host_tools)]
#[test]
fn a_strangers_query_is_truncated_until_it_has_come_over_tcp() {
    let site = Site::start(Guard::Enforce, &format!("{DNS_RULE}action = 'challenge'"));
    let _nsd = Nsd::start(&site);
    assert_truncated(&site, 10, &plain_query());
    assert_truncated(&site, 11, &query());
    assert!(connections_to_resolve(&Resolver::start(&site, 1)) > 0);
    // The handshake has proved the resolver's address, so UDP from there now reaches NSD.
    assert!(ask(&site, 1, &query()).unwrap().has_address());
}

#[needs(host_tools)]
#[test]
fn a_stranger_gets_in_by_its_second_try_where_tcp_is_closed() {
    let site = Site::start(Guard::Enforce, "");
    let _server = start_server_without_tcp(&site);
    assert_eq!(connections_to_resolve(&Resolver::start(&site, 1)), 0);

    site.ctl("rule add dns --proto udp --dport 53 --action challenge");
    let first = ask(&site, 10, &query());
    assert!(first.is_err(), "the first try drew {first:?}");
    assert!(ask(&site, 10, &query()).expect("the second try was dropped").has_address());
    assert_eq!(connections_to_resolve(&Resolver::start(&site, 2)), 0);
    assert_eq!(kernel_counter("TcpOutRsts"), 0, "Unbound was sent to the closed port");
}
