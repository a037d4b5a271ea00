//! The usual test setup, a daemon in a lab with some peers, and common checks on it.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::ops::Deref;
use std::thread;
use std::time::Duration;

use aya::maps::MapInfo;
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use nix::mount::{MsFlags, mount};
use nix::sys::socket::{setsockopt, sockopt::TcpCongestion};
use nix::unistd::Pid;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Namespace, Peer, Program, Wire, pin_thread, run, scaled};

use crate::lifecycle::startup::{NEEDED, with_only};
use crate::support::probe::is_linux_6_1;

pub const MODES: [&str; 2] = ["native", "generic"];
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Testbed {
    pub daemon: Daemon,
    pub peers: Vec<Peer>,
    pub lab: Lab,
}

impl Deref for Testbed {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl Testbed {
    /// Creates the lab and the peers, without starting the daemon.
    pub fn stopped(peers: u8, config: &str) -> Self {
        let lab = Lab::enter();
        let peers = (0..peers).map(|number| lab.peer(number)).collect();
        Self { daemon: Daemon::new(&lab, config), peers, lab }
    }

    pub fn new(peers: u8, config: &str) -> Self {
        let mut testbed = Self::stopped(peers, config);
        testbed.daemon.resume();
        testbed
    }

    /// Starts the daemon with only the capabilities that the systemd service has.
    pub fn confined(peers: u8, config: &str) -> Self {
        let mut testbed = Self::stopped(peers, config);
        testbed.daemon.launcher = with_only(NEEDED);
        testbed.daemon.resume();
        testbed
    }

    /// Opens a packet socket on the first peer. Frames sent on it arrive on eth0.
    pub fn wire(&self) -> Wire {
        self.peers[0].wire()
    }

    /// Sends copies of a packet to eth0.
    pub fn send(&self, packet: &Packet, count: usize) {
        self.wire().repeat(&packet.bytes(), count);
    }

    /// Whether the program on eth0 passes a packet, in a BPF test run.
    pub fn passes(&self, packet: &Packet) -> bool {
        self.program("eth0").verdict(&packet.bytes()) == Program::PASS
    }

    /// Checks that eth0 drops packets from each of `dropped`, and passes those from each of
    /// `passed`.
    #[track_caller]
    pub fn drops_only(&self, dropped: &[&str], passed: &[&str]) {
        let program = self.program("eth0");
        for (sources, verdict) in [(dropped, Program::DROP), (passed, Program::PASS)] {
            for source in sources {
                let frame = Packet::default().from(source).bytes();
                assert_eq!(program.verdict(&frame), verdict, "{source}");
            }
        }
    }

    /// The XDP programs that use this daemon's context map. That excludes those loaded only for
    /// test runs.
    pub fn loaded_programs(&self) -> Vec<ProgramInfo> {
        let context = MapInfo::from_pin("/sys/fs/bpf/xdpd/entry-1/contexts").unwrap().id();
        let uses_context = |program: &ProgramInfo| {
            program.map_ids().ok().flatten().is_some_and(|ids| ids.contains(&context))
        };
        loaded_programs().flatten().filter(uses_context).collect()
    }

    /// The most recently loaded `xdpd_plain`, the policy's program for plain TCP and UDP.
    pub fn policy_program(&self) -> ProgramInfo {
        let plain = self
            .loaded_programs()
            .into_iter()
            .filter(|program| program.name_as_str() == Some("xdpd_plain"));
        plain.max_by_key(ProgramInfo::id).unwrap()
    }

    /// Bind-mounts a file with `contents` over `path`, in this test's mount namespace.
    pub fn override_file(&self, path: &str, contents: impl AsRef<[u8]>) {
        let (file, none) = (self.lab.write(&path.replace('/', "-"), contents), None::<&str>);
        mount(Some(&file), path, none, MsFlags::MS_BIND, none).unwrap();
    }
}

/// Defers NAPI polling on a device, so that its XDP program gets frames in batches, on `cpu`.
///
/// NAPI is also made threaded. Otherwise its timer would run the program inside whatever task it
/// interrupts, and some hardened kernels fire no tracepoints in certain tasks.
pub fn defer_napi(device: &str, cpu: usize) {
    run(&format!("ethtool -K {device} gro on"));
    let others = napi_threads();
    fs::write(format!("/sys/class/net/{device}/threaded"), "1").unwrap();
    for thread in napi_threads().into_iter().filter(|thread| !others.contains(thread)) {
        pin_thread(thread, cpu);
    }
    let nanoseconds = scaled("3000000", "50000000");
    for (name, value) in [("gro_flush_timeout", nanoseconds), ("napi_defer_hard_irqs", "100")] {
        fs::write(format!("/sys/class/net/{device}/{name}"), value).unwrap();
    }
}

/// Whether a TC program of xdpd's is on eth0.
pub fn has_tc_program(direction: TcAttachType) -> bool {
    if !is_linux_6_1() {
        return !SchedClassifier::query_tcx("eth0", direction).unwrap().1.is_empty();
    }
    run(&format!("tc filter show dev eth0 {direction:?}").to_lowercase()).contains("xdpd_")
}

/// Detaches xdpd's TC program from eth0, as another tool might. `folder` holds the program's pin.
pub fn detach_tc_program(folder: &str) {
    let mut pins = fs::read_dir(format!("/sys/fs/bpf/xdpd/{folder}")).unwrap();
    match is_linux_6_1() {
        true => drop(run("tc qdisc del dev eth0 clsact")),
        false => xdpd_lab::detach_link(&pins.next().unwrap().unwrap().path()),
    }
}

fn napi_threads() -> Vec<Pid> {
    let tasks = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let entry = entry.ok()?;
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        name.starts_with("napi/").then_some(entry.file_name().to_str()?.parse().ok()?)
    });
    tasks.map(Pid::from_raw).collect()
}

/// Has a client send random bytes to a listener, and checks that they all arrive.
pub fn transfer(client: &Namespace, listener: &TcpListener, address: IpAddr, size: usize) {
    let mut sent = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut sent);
    let server = (address, listener.local_addr().unwrap().port()).into();
    let mut near = client.inside(|| TcpStream::connect_timeout(&server, TIMEOUT)).unwrap();
    let (mut far, mut received) = (listener.accept().unwrap().0, vec![0; size]);
    // BBR sends from a pacing timer, in which a tracepoint may not fire. See `defer_napi`.
    setsockopt(&near, TcpCongestion, &"reno".into()).unwrap();
    near.set_write_timeout(Some(TIMEOUT)).unwrap();
    far.set_read_timeout(Some(TIMEOUT)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| near.write_all(&sent).unwrap());
        far.read_exact(&mut received).unwrap();
    });
    assert!(received == sent, "the bytes changed on the way");
}
