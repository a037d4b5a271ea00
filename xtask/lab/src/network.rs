//! The namespaces, and the veth pairs between them.

use std::fs::{self, File};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::thread;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use tempfile::TempDir;

use crate::frame::Packet;
use crate::os::shell::{eventually, run};
use crate::traffic::Wire;

/// A private network and mount namespace, with a temporary folder. [`Lab::enter`] moves the calling
/// thread into them, and its child threads and processes inherit them. They have no link to the
/// outside, and end with the thread.
pub struct Lab {
    dir: TempDir,
}

impl Lab {
    pub fn enter() -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS)
            .expect("namespaces need root; run this through `cargo xtask`");
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        // A fresh sysfs shows this namespace's devices, and hides the machine's /sys/fs/bpf.
        mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), none).unwrap();
        mount(Some("bpf"), "/sys/fs/bpf", Some("bpf"), MsFlags::empty(), none).unwrap();
        set_defaults();
        Self { dir: tempfile::Builder::new().prefix("xdpd-lab-").tempdir().unwrap() }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// Adds a ruleset to nftables.
    #[track_caller]
    pub fn load_nftables(&self, ruleset: &str) {
        run(&format!("nft -f {}", self.write("ruleset.nft", ruleset).display()));
    }

    /// Creates the veth pairs `manyN` and `farN`, with both ends in the lab. Returns a config that
    /// attaches each `manyN`.
    pub fn many_veths(&self, count: usize) -> String {
        let pair =
            |n| format!("link add many{n} up type veth peer name far{n}\nlink set far{n} up\n");
        let batch = self.write("veths", (0..count).map(pair).collect::<String>());
        run(&format!("ip -batch {}", batch.display()));
        (0..count).map(|n| format!("[interfaces.many{n}]\n")).collect()
    }

    /// Creates a peer on `ethN`. The lab's address is 198.18.N.1, and the peer's is 198.18.N.2.
    pub fn peer(&self, number: u8) -> Peer {
        let peer = Peer { namespace: Namespace::create(), number, device: format!("eth{number}") };
        peer.plug_in("");
        peer
    }
}

/// Brings up loopback, and turns off `rp_filter` and IPv6. A test has to ask for IPv6, since
/// neighbor discovery and MLD would disturb exact packet counts.
fn set_defaults() {
    run("ip link set lo up");
    fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").unwrap();
    fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
    for scope in ["all", "default"] {
        fs::write(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"), "0").unwrap();
    }
}

pub struct Namespace(File);

impl Namespace {
    pub fn create() -> Self {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            set_defaults();
            Self::current()
        };
        thread::spawn(create).join().unwrap()
    }

    /// The calling thread's network namespace.
    pub fn current() -> Self {
        Self(File::open("/proc/thread-self/ns/net").unwrap())
    }

    /// A path to the namespace, for `ip link set ... netns`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `work` on a thread in this namespace. A socket that it creates stays in the namespace.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let joined = thread::scope(|scope| {
            let enter = || setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            scope.spawn(move || (enter(), work()).1).join()
        });
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn run(&self, line: &str) -> String {
        self.inside(|| run(line))
    }
}

/// A host at the far end of a veth pair. Its end of the pair is called `wire`.
pub struct Peer {
    pub namespace: Namespace,
    pub number: u8,
    /// The name of the lab's end.
    pub device: String,
}

impl Peer {
    /// Creates the pair, with `options` for both ends.
    pub fn plug_in(&self, options: &str) {
        let (device, path) = (&self.device, self.namespace.path());
        let (near, far) = (mac_text(self.mac(1)), mac_text(self.mac(2)));
        run(&format!(
            "ip link add {device} address {near} {options} type veth \
             peer name wire address {far} {options} netns {path}"
        ));
        let configure = |device: &str, own: u8, other: u8| {
            run(&format!("ip address add {}/24 dev {device}", self.address(own)));
            // Turn off checksum offload, since a redirect loses partial checksums. A veth accepts
            // redirected frames only with GRO on.
            run(&format!(
                "ethtool -K {device} tx off txvlan off gro {}",
                if own == 2 { "on" } else { "off" }
            ));
            run(&format!("ip link set {device} up"));
            let (address, mac) = (self.address(other), mac_text(self.mac(other)));
            run(&format!("ip neigh replace {address} lladdr {mac} dev {device} nud permanent"));
        };
        configure(device, 1, 2);
        self.namespace.inside(|| configure("wire", 2, 1));
        self.wait_until_up();
    }

    pub fn wait_until_up(&self) {
        let is_up = |device: &str| run(&format!("ip link show {device}")).contains("state UP");
        eventually("the link is up", || {
            is_up(&self.device) && self.namespace.inside(|| is_up("wire"))
        });
    }

    /// Gives both ends an address in 2001:db8:N::/64.
    pub fn enable_ipv6(&self) {
        let configure = |device: &str, host: u8| {
            fs::write(format!("/proc/sys/net/ipv6/conf/{device}/disable_ipv6"), "0").unwrap();
            run(&format!("ip address add {}/64 dev {device} nodad", self.address6(host)));
        };
        configure(&self.device, 1);
        self.namespace.inside(|| configure("wire", 2));
    }

    pub fn address(&self, host: u8) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, self.number, host)
    }

    pub fn address6(&self, host: u8) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xDB8, self.number.into(), 0, 0, 0, 0, host.into())
    }

    pub fn mac(&self, host: u8) -> [u8; 6] {
        [2, 0, 0, 0, self.number, host]
    }

    /// A UDP packet from the peer to the lab.
    pub fn udp(&self, port: u16) -> Packet {
        let (src, dst) = (self.address(2).into(), self.address(1).into());
        Packet {
            src_mac: self.mac(2),
            dst_mac: self.mac(1),
            src,
            dst,
            dport: port,
            ..Packet::default()
        }
    }

    /// A packet socket on the peer's end.
    pub fn wire(&self) -> Wire {
        self.namespace.inside(|| Wire::open("wire"))
    }
}

pub(crate) fn mac_text(mac: [u8; 6]) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}
