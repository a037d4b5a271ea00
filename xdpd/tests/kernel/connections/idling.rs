//! A valid TCP reset ends the flow entry of a container's connection. An invalid one must not,
//! however long the connection then stays idle.

use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use aya::maps::{Array, Map, MapData};
use nix::sys::socket::{setsockopt, sockopt};
use nix::time::ClockId;
use xdpd_abi::flows::{Line, Phase, SECRET_LINE, Status, ticks};
use xdpd_lab::{Program, Wire, eventually};

use super::network::{DENY, Network, assert_delivers};
use super::other_tools::masquerade;
use super::segments::Segment;
use crate::lifecycle::no_gap::resources::PINS;

/// Longer than the timeout of every flow entry except that of an open connection.
pub const LONG_PAUSE: Duration = Duration::from_secs(145);

/// Simulates `time` without traffic, by ending the flow entries that would time out in that period.
pub fn idle_for(time: Duration) {
    let map = Map::Array(MapData::from_pin(format!("{PINS}/flows-1/table")).unwrap());
    let mut table = Array::<_, [u64; 8]>::try_from(map).unwrap();
    let uptime = Duration::from(ClockId::CLOCK_MONOTONIC.now().unwrap());
    let then = ticks((uptime + time).as_nanos() as u64);
    for number in 0..SECRET_LINE {
        let mut line: Line = bytemuck::cast(table.get(&number, 0).unwrap());
        let lapses = |status: Status| !status.is(Phase::Expired) && status.expires_at() <= then;
        if line.iter().any(|entry| lapses(entry.status)) {
            for entry in line.iter_mut().filter(|entry| lapses(entry.status)) {
                entry.status = entry.status.with_phase(Phase::Expired);
            }
            table.set(number, bytemuck::cast::<_, [u64; 8]>(line), 0).unwrap();
        }
    }
}

/// Closes the connection with a reset.
fn abort(stream: TcpStream) {
    setsockopt(&stream, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 }).unwrap();
}

/// A container's connection to the server, and a packet socket that sees what the host sends.
struct Watched {
    near: TcpStream,
    far: TcpStream,
    wire: Wire,
    /// A bare ACK from the server, with the right numbers.
    from_server: Segment,
}

impl Watched {
    fn open(network: &Network, address: IpAddr) -> Self {
        let wire = network.bed.wire().listening();
        let [near, far] = network.connection(network.container(), address);
        let server = far.local_addr().unwrap();
        let last_ack = Segment::receive(&wire, |sent| sent.destination() == server && sent.tcp.ack);
        Self { near, far, wire, from_server: last_ack.reply() }
    }

    fn send_reset(&self, sequence_error: u32) {
        let mut reset = self.from_server.clone();
        (reset.tcp.rst, reset.tcp.ack) = (true, false);
        reset.tcp.sequence_number = reset.tcp.sequence_number.wrapping_add(sequence_error);
        self.wire.send([reset.bytes()]);
    }

    fn wait_for_answer(&self) -> Segment {
        let server = self.far.local_addr().unwrap();
        Segment::receive(&self.wire, |sent| sent.destination() == server)
    }
}

#[test]
fn a_reset_with_a_wrong_sequence_number_does_not_cut_an_idle_connection() {
    let network = Network::new(DENY);
    let mut connections = Vec::new();
    for address in network.server_addresses() {
        // The container ignores a reset outside its window, and answers one inside with a challenge
        // ACK.
        let [silent, late, challenged, busy] = [(); 4].map(|()| Watched::open(&network, address));
        silent.send_reset(1 << 30);
        late.send_reset(1_u32.wrapping_neg());
        challenged.send_reset(1000);
        assert!(challenged.wait_for_answer().tcp.ack);
        busy.send_reset(1 << 30);
        assert_delivers(&busy.far, &busy.near);
        assert_delivers(&busy.near, &busy.far);
        connections.extend([silent, late, challenged, busy]);
    }
    idle_for(LONG_PAUSE);
    connections.iter().for_each(|connection| assert_delivers(&connection.far, &connection.near));
    network.bed.expect("dropped_packets_total", 0);
}

/// Conntrack does not translate a segment that is out of the window, so the host's own stack answers it.
#[test]
fn the_hosts_reset_for_a_stray_segment_does_not_cut_a_masqueraded_connection() {
    let network = Network::new(DENY);
    masquerade(&network);
    for address in network.server_addresses() {
        let connection = Watched::open(&network, address);
        let mut stray = connection.from_server.clone();
        stray.tcp.acknowledgment_number = stray.tcp.acknowledgment_number.wrapping_add(1 << 30);
        connection.wire.send([stray.bytes()]);
        assert!(connection.wait_for_answer().tcp.rst);
        idle_for(LONG_PAUSE);
        assert_delivers(&connection.far, &connection.near);
    }
    network.bed.expect("dropped_packets_total", 0);
}

#[test]
fn a_real_reset_from_either_end_lets_the_connection_lapse() {
    let network = Network::new(DENY);
    let program = network.bed.program("eth0");
    for address in network.server_addresses() {
        for is_from_server in [true, false] {
            let Watched { near, far, from_server, .. } = Watched::open(&network, address);
            assert_eq!(program.verdict(&from_server.bytes()), Program::PASS);
            let (aborting, other) = if is_from_server { (far, near) } else { (near, far) };
            abort(aborting);
            eventually("the reset has arrived", || other.take_error().unwrap().is_some());
            idle_for(LONG_PAUSE);
            assert_eq!(program.verdict(&from_server.bytes()), Program::DROP);
        }
    }
}
