//! Floods from forged addresses, and how much of them reaches the host's network stack.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use etherparse::TcpOptionElement::{
    MaximumSegmentSize, Noop, SelectiveAcknowledgementPermitted, Timestamp, WindowScale,
};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Wire, run, scaled};

use super::site::{Guard, Site};

pub const FORGED_SOURCES: &str = "100.64.0.0/10";
/// Every flood ends after this time, even if its test hangs.
const MAX_DURATION: Duration = Duration::from_secs(120);
/// The shortest time over which the stopped share is measured.
const MIN_MEASURED: Duration = Duration::from_secs(2);
const BURST: u64 = 25;

/// Packets a second. On a real CPU, this is above the default threshold.
pub fn rate() -> u64 {
    scaled(28_000, 1000)
}

/// The time that the guard has to stop a flood.
fn reaction_time() -> Duration {
    Duration::from_secs(scaled(1, 5))
}

/// The figures of a flood, from the end of the guard's reaction time on.
#[derive(Debug)]
pub struct Flood {
    pub sent: u64,
    pub arrived: u64,
    pub per_second: u64,
}

impl Flood {
    /// Floods the host from the router. `frame` makes a frame from a source that is never used
    /// twice. Runs `clients` once the guard has had its time to react.
    pub fn during<T>(
        site: &Site,
        frame: impl Fn(Ipv4Addr) -> Vec<u8> + Sync,
        clients: impl FnOnce() -> T,
    ) -> (Self, T) {
        Self::on_wire(site, &site.wire(), frame, clients)
    }

    /// Like [`Self::during`], but the frames are sent on `wire`.
    pub fn on_wire<T>(
        site: &Site,
        wire: &Wire,
        frame: impl Fn(Ipv4Addr) -> Vec<u8> + Sync,
        clients: impl FnOnce() -> T,
    ) -> (Self, T) {
        site.lab.load_nftables(&format!(
            "table ip flood {{ chain first {{ \
             type filter hook prerouting priority -500; \
             ip saddr {FORGED_SOURCES} counter; }}; }}\n"
        ));
        let (sent, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
        let (start, sent_before, arrived_before, outcome) = thread::scope(|scope| {
            scope.spawn(|| send(wire, &frame, &sent, &is_over));
            let _end = SetOnDrop(&is_over);
            thread::sleep(reaction_time());
            let (arrived_before, sent_before) = (arrived(), sent.load(Relaxed));
            let start = Instant::now();
            let outcome = clients();
            thread::sleep(MIN_MEASURED.saturating_sub(start.elapsed()));
            (start, sent_before, arrived_before, outcome)
        });
        let sent = sent.into_inner() - sent_before;
        let per_second = (sent as f64 / start.elapsed().as_secs_f64()) as u64;
        let flood = Self { sent, arrived: arrived() - arrived_before, per_second };
        println!("{:?}: {:.2}% stopped of {flood:?}", site.guard, flood.percent_stopped());
        assert!(flood.per_second > rate() * 3 / 4, "this machine cannot keep up the flood");
        (flood, outcome)
    }

    fn percent_stopped(&self) -> f64 {
        100.0 * self.sent.saturating_sub(self.arrived) as f64 / self.sent as f64
    }

    /// Checks that the guard stopped 99% of the flood. With the guard off, checks that the flood
    /// arrived, which shows that nothing else stops it.
    #[track_caller]
    pub fn assert_stopped_only_by(&self, guard: Guard) {
        let expected = if guard == Guard::Off { 0.0..=10.0 } else { 99.0..=100.0 };
        let stopped = self.percent_stopped();
        assert!(expected.contains(&stopped), "{stopped:.2}% was stopped, not {expected:?}");
    }
}

/// Ends the flood even if the clients panic.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn send(wire: &Wire, frame: impl Fn(Ipv4Addr) -> Vec<u8>, sent: &AtomicU64, is_over: &AtomicBool) {
    let start = Instant::now();
    for first in (0..rate() * MAX_DURATION.as_secs()).step_by(BURST as usize) {
        if is_over.load(Relaxed) || start.elapsed() > MAX_DURATION {
            return;
        }
        let due = Duration::from_secs_f64(first as f64 / rate() as f64);
        thread::sleep(due.saturating_sub(start.elapsed()));
        wire.send((first..first + BURST).map(|number| frame(forged_source(number))));
        sent.fetch_add(BURST, Relaxed);
    }
}

/// Multiplying by an odd number scatters the addresses, and repeats none of the 2^22.
fn forged_source(number: u64) -> Ipv4Addr {
    let offset = (number * 2_654_435_761) as u32 % (1 << 22);
    Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + offset)
}

fn arrived() -> u64 {
    let listing = run("nft list table ip flood");
    listing
        .split_whitespace()
        .skip_while(|word| *word != "packets")
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

/// A UDP frame from the router to the host.
pub fn datagram(source: Ipv4Addr, dport: u16, payload: Vec<u8>) -> Vec<u8> {
    let sport = fastrand::u16(1024..);
    Packet { src: source.into(), sport, dport, payload, ..Packet::default() }.bytes()
}

/// A frame from the router to the host, with the SYN that a Linux client would send.
pub fn linux_syn(source: Ipv4Addr, server: SocketAddrV4) -> Vec<u8> {
    let Packet { src_mac, dst_mac, .. } = Packet::default();
    let options = [
        MaximumSegmentSize(1460),
        SelectiveAcknowledgementPermitted,
        Timestamp(fastrand::u32(..), 0),
        Noop,
        WindowScale(7),
    ];
    let syn = PacketBuilder::ethernet2(src_mac, dst_mac)
        .ipv4(source.octets(), server.ip().octets(), 64)
        .tcp(fastrand::u16(32768..61000), server.port(), fastrand::u32(..), 64240)
        .syn();
    let mut frame = Vec::new();
    syn.options(&options).unwrap().write(&mut frame, &[]).unwrap();
    frame
}
