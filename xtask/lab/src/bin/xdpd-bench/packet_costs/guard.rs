//! Measures what a packet costs with the guard on: in a flood, and in calm times.

use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use xdpd_lab::attack::{CrowdPlan, Flood, Forwarding, TCP_PORT, UDP_PORT, Victim, victim_number};
use xdpd_lab::frame::{ACK, Packet, TCP, UDP};
use xdpd_lab::{Program, eventually};

use super::packets::udp9_flood;
use super::release::LAST;
use crate::harness::driver::{costs, on_cpu};
use crate::harness::subject::{Host, Subject};
use crate::inputs::policies::DROP_UDP9;
use crate::inputs::workload::{Flow, MANY, Workload};
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report, isolated};

/// No test run reaches this threshold, so neither guard takes its frames for a flood.
const CALM: &str = "[interfaces.eth0]\n[guard]\nmode = 'enforce'\nthreshold = '900000000/s'";
const CLIENTS: u32 = 256;
const PORT: u16 = 80;

type Shape = fn(Flow) -> Flow;

/// Lets the guard find its own rules against the frames, and returns the program that has them.
fn under_flood(frames: &Workload) -> Subject {
    let mut victim = Victim::start("mode = 'enforce'");
    let program = victim.daemon.program("eth0");
    let crowd = CrowdPlan::udp(UDP_PORT).start(&victim.peer);
    crowd.wait_until_known();
    // These are not the frames that are checked first, which would then be second tries.
    victim.during(&Flood(frames.frames().skip(MANY / 2).collect()), || {
        sleep(Duration::from_secs(2));
        victim.daemon.signal(Signal::SIGSTOP);
    });
    drop(crowd);
    victim.clients.stop();
    Subject::guarded(program, victim)
}

pub fn drops(report: &mut Report) {
    let floods: [(_, Shape); 3] = [
        ("UDP at closed ports", |flow| Flow { dport: 10_000 + flow.dport % 20_000, ..flow }),
        ("ACKs at a service", |flow| Flow { proto: TCP, dport: TCP_PORT, ..flow }),
        ("junk at a service", |flow| Flow { dport: UDP_PORT, ..flow }),
    ];
    for (name, shape) in floods {
        let frames = Workload::spoofed(Program::DROP, shape);
        let [guarded, plain] = isolated(|| {
            let plain = Subject::xdpd(DROP_UDP9);
            costs([(&under_flood(&frames), &frames), (&plain, &udp9_flood())])
        });
        let work = format!("The guard drops {name}");
        report.compare(&work, "ns", &guarded, ("a plain drop", &plain), Goal::AtMost(3.0));
    }
}

/// Floods `count` customers, each at a UDP port of its own and with stray segments. Returns the
/// program with the guard's rules against that, and the frames of both kinds.
fn with_victims(count: u16) -> (Subject, [Workload; 2]) {
    let frames = [UDP, TCP].map(|proto| {
        Workload::spoofed(Program::DROP, |flow| {
            let number = flow.dport % count;
            let IpAddr::V4(dst) = victim_number(number) else { unreachable!() };
            Flow { dst: dst.into(), proto, dport: 20_000 + number, ..flow }
        })
    });
    let mut victim = Victim::behind(Forwarding::Kernel, "mode = 'enforce'\nthreshold = '200/s'");
    let program = victim.daemon.program("eth0");
    victim.refuse_without_limit();
    sleep(Duration::from_secs(2));
    let flood = Flood::generated(|packet, random| {
        let (number, proto) = (random.u16(..count), if random.bool() { UDP } else { TCP });
        Packet { dst: victim_number(number), proto, flags: ACK, dport: 20_000 + number, ..packet }
    });
    let has_rules = || victim.guard()["rules"].as_u64() >= Some(2 * u64::from(count));
    victim.during(&flood, || {
        eventually("every vector has its rule", has_rules);
        victim.daemon.signal(Signal::SIGSTOP);
    });
    victim.clients.stop();
    (Subject::guarded(program, victim), frames)
}

pub fn victims(report: &mut Report) {
    let figures = isolated(|| {
        let [(one, one_frames), (many, many_frames)] = [1, 256].map(with_victims);
        [0, 1].map(|kind| costs([(&many, &many_frames[kind]), (&one, &one_frames[kind])]))
    });
    for (work, [many, one]) in ["drops UDP", "challenges ACKs"].into_iter().zip(figures) {
        let work = format!("The guard {work} for 256 victims");
        report.compare(&work, "ns", &many, ("for one", &one), Goal::AtMost(1.5));
    }
}

/// Times an egress program on one frame. The figure includes the test run's own loop.
fn egress_costs(programs: &[Program; 2], frame: &[u8]) -> [Figure; 2] {
    let time = |program: &Program| program.run(frame, 500_000).2.as_nanos() as f64;
    let rounds = on_cpu(0, || [(); 7].map(|()| programs.each_ref().map(time)));
    [0, 1].map(|build| rounds.iter().map(|round| round[build]).collect())
}

pub fn calm(report: &mut Report) {
    let start =
        |build| (Host::of_build(build, 1, CALM, &[]), Program::latest("xdpd_egress").unwrap());
    // A test run looks sockets up in its caller's namespace, so both builds find the second's.
    let [(release, release_egress), (ours, our_egress)] = [LAST.1, "xdpd"].map(start);
    let (peer, egress) = (&ours.peers[0], [our_egress, release_egress]);
    let (own, client) = (peer.address(1), peer.address(2));
    let _sockets = UdpSocket::bind((own, PORT)).unwrap();
    let listener = TcpListener::bind((own, PORT)).unwrap();
    let connect = |_| {
        let client = peer.namespace.inside(|| TcpStream::connect((own, PORT))).unwrap();
        (client.local_addr().unwrap().port(), client, listener.accept().unwrap())
    };
    let connections: Vec<_> = (0..CLIENTS).map(connect).collect();
    let segments = Workload::flows(Program::PASS, |flow| {
        let sport = connections[(flow.src % CLIENTS) as usize].0;
        Flow { src: client.into(), proto: TCP, sport, dport: PORT, ..flow }
    });
    let requests = Workload::flows(Program::PASS, |flow| Flow {
        src: u32::from(client) + flow.src % CLIENTS,
        sport: 5000,
        dport: PORT,
        ..flow
    });
    let answer = Packet {
        src: own.into(),
        dst: client.into(),
        sport: PORT,
        dport: 5000,
        ..Packet::default()
    };
    let segment = Packet { proto: TCP, flags: ACK, dport: connections[0].0, ..answer.clone() };

    let [ours, release] = [ours, release].map(Subject::of_host);
    let mut add = |work: &str, [ours, release]: [Figure; 2]| {
        let (work, against) = (format!("Guard on: {work}"), format!("xdpd {}", LAST.0));
        report.compare(&work, "ns", &ours, (&against, &release), Goal::AtMost(1.0));
    };
    add("a TCP segment arrives", costs([(&ours, &segments), (&release, &segments)]));
    add("a TCP segment leaves", egress_costs(&egress, &segment.bytes()));
    add("a UDP request arrives", costs([(&ours, &requests), (&release, &requests)]));
    add("a UDP answer leaves", egress_costs(&egress, &answer.bytes()));
}
