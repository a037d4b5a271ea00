//! Large requests and slow clients do not block other clients.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;
use xdpd_lab::{Daemon, Lab, eventually, scaled};
use xdpd_proto::v1::{AddEntriesRequest, LoadSetRequest, WatchStatsRequest};

use super::certificates::{self, SERVER};
use crate::support::probe::{drops, is_member, revision};

const METRICS: &str = "127.0.0.1:9737";
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(120));

fn ban(entries: Vec<String>) -> AddEntriesRequest {
    AddEntriesRequest { set: "block".into(), entries, ..Default::default() }
}

fn connect(address: &str, greeting: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(TIMEOUT).unwrap();
    // The daemon may have hung up already.
    let _ = stream.write_all(greeting);
    stream
}

#[track_caller]
fn read_until_hung_up_on(mut stream: impl Read) -> String {
    let mut reply = Vec::new();
    let ending = stream.read_to_end(&mut reply).map_err(|cause| io::Error::kind(&cause));
    assert!(matches!(ending, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ending:?}");
    String::from_utf8_lossy(&reply).into()
}

#[tokio::test]
async fn oversized_requests_and_too_many_streams_are_refused() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, "");
    let (mut client, before) = (daemon.client().await, revision(&daemon));
    let huge = client.add_entries(ban(vec!["1".repeat(5 << 20)])).await;
    assert_eq!(huge.unwrap_err().code(), Code::OutOfRange);
    let many = (0..65_537).map(|host| Ipv4Addr::from_bits(0x0A00_0000 + host).to_string());
    let many = client.add_entries(ban(many.collect())).await;
    assert_eq!(many.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(revision(&daemon), before);

    let request = format!("GET /metrics HTTP/1.1\r\nPadding: {}\r\n\r\n", "x".repeat(1 << 20));
    assert!(!read_until_hung_up_on(connect(METRICS, request.as_bytes())).contains("xdpd_"));

    let (watch, mut watches) =
        (WatchStatsRequest { rules: false, interval_ms: 60_000, ..Default::default() }, Vec::new());
    for _ in 0..64 {
        watches.push(daemon.client().await.watch_stats(watch).await.unwrap());
    }
    assert_eq!(client.watch_stats(watch).await.unwrap_err().code(), Code::ResourceExhausted);
    daemon.ctl("block 10.0.0.1");
    daemon.expect("set_entries set=block", 1);
}

#[needs(little_cpu)]
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn slow_clients_are_hung_up_on_and_keep_nobody_out() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, &certificates::set_up(&lab));
    let (sender, messages) = mpsc::channel(1);
    let part = LoadSetRequest {
        set: "block".into(),
        entries: vec!["10.0.0.2".into()],
        ..Default::default()
    };
    sender.send(part).await.unwrap();
    let mut client = daemon.client().await;
    let load = tokio::spawn(async move { client.load_set(ReceiverStream::new(messages)).await });

    let descriptors = || fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    let before = descriptors();
    let local = UnixStream::connect(daemon.path("xdpd.sock")).unwrap();
    local.set_read_timeout(TIMEOUT).unwrap();
    let half_a_request = (0..120).map(|_| connect(METRICS, b"GET /metrics HTTP/1.1\r\n"));
    let half_a_handshake = (0..200).map(|_| connect(SERVER, &[0x16, 3, 1]));
    let crowd: Vec<_> = half_a_request.chain(half_a_handshake).collect();
    daemon.ctl(&format!(
        "--server {SERVER} --ca ca.pem --cert admin.pem --key admin.key block 10.0.0.1"
    ));
    daemon.expect("set_entries set=block", 1);
    assert!(descriptors() <= before + 64 + 128 + 8, "{} more", descriptors() - before);

    read_until_hung_up_on(local);
    crowd.into_iter().map(read_until_hung_up_on).for_each(drop);
    eventually("the stalled load is ended", || load.is_finished());
    assert_eq!(load.await.unwrap().unwrap_err().code(), Code::DeadlineExceeded);
    assert!(is_member(&daemon, "block", "10.0.0.1") && !is_member(&daemon, "block", "10.0.0.2"));
}

/// A load first receives and sorts its list, then writes it to the database, and then builds the
/// table. The test sends its bans once the database has grown. If they get lower revisions than the
/// load, they were served during the slow part of the load.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_ban_and_a_scrape_overtake_a_large_load() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let daemon = Daemon::start(&lab, "[interfaces.eth1]");
    lab.write("earlier", "10.0.0.0\n");
    daemon.ctl("set load block earlier");
    let (parts, mut random) = (scaled(100, 20), fastrand::Rng::with_seed(1));
    let list: Vec<_> = (0..parts)
        .map(|_| {
            let mut host =
                || [&[64 + 128, 0x20, 0x01][..], &random.u128(..).to_be_bytes()[2..]].concat();
            let packed = (0..10_000).flat_map(|_| host()).collect();
            LoadSetRequest { set: "block".into(), packed, ..Default::default() }
        })
        .collect();
    let stored = || fs::metadata(daemon.path("state/state.db-wal")).unwrap().len();
    let (mut loader, mut banner, empty) = (daemon.client().await, daemon.client().await, stored());
    let load = tokio::spawn(async move { loader.load_set(tokio_stream::iter(list)).await });
    eventually("the list is being stored", || stored() > empty);

    let mut overtakers = Vec::new();
    for host in (1..=3).map(|host| format!("10.0.0.{host}")) {
        let done = banner.add_entries(ban(vec![host])).await.unwrap().into_inner();
        overtakers.push((done.revision, daemon.metrics().sum("set_entries set=block")));
    }
    let loaded = load.await.unwrap().unwrap().into_inner();
    assert_eq!(loaded.entries, parts * 10_000);
    assert_eq!(overtakers, [3, 2, 1].map(|ahead| (loaded.revision - ahead, 5 - ahead)));
    // The load replaced the earlier load, and kept what was added meanwhile.
    assert_eq!(
        [0, 1, 2, 3].map(|host| drops("eth1", &format!("10.0.0.{host}"))),
        [false, true, true, true]
    );
}
