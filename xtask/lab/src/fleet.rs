//! A three-member etcd cluster over TLS, and xdpd hosts that each have their own namespaces.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use crate::certificates::{authority, issue};
use crate::frame::Packet;
use crate::{Background, Daemon, Lab, Metrics, Peer, Program, Ran, binary, eventually};

/// Debian's etcd, listening in the lab's namespace. It requires client certificates.
pub struct Cluster {
    dir: PathBuf,
    flags: &'static str,
    pub members: [Option<Background>; 3],
}

fn endpoints(address: &str) -> [String; 3] {
    [0, 1, 2].map(|member| format!("https://{address}:{}", 2379 + 10 * member))
}

impl Cluster {
    pub fn start(lab: &Lab) -> Self {
        Self::start_with(lab, "")
    }

    /// `flags` are given to each member, which runs in the lab's folder.
    pub fn start_with(lab: &Lab, flags: &'static str) -> Self {
        authority(lab, "ca");
        for name in ["etcd", "edge", "root"] {
            issue(lab, "ca", name, &format!("/CN={name}"));
        }
        let mut cluster = Self { dir: lab.dir().into(), flags, members: Default::default() };
        cluster.resume();
        cluster
    }

    /// Starts the members that are not running.
    pub fn resume(&mut self) {
        let peer = |member: usize| format!("https://127.0.0.1:{}", 2380 + 10 * member);
        let all = [0, 1, 2].map(|member| format!("m{member}={}", peer(member))).join(",");
        for (member, process) in
            self.members.iter_mut().enumerate().filter(|(_, process)| process.is_none())
        {
            let line = format!(
                "--name m{member} --initial-cluster {all} --listen-peer-urls {0} \
                 --initial-advertise-peer-urls {0} --peer-cert-file etcd.pem --peer-key-file etcd.key \
                 --peer-trusted-ca-file ca.pem --listen-client-urls {1} --advertise-client-urls {1} \
                 --cert-file etcd.pem --key-file etcd.key --trusted-ca-file ca.pem --client-cert-auth \
                 --enable-grpc-gateway=false --logger zap --log-level error",
                peer(member),
                endpoints("0.0.0.0")[member],
            );
            let mut etcd = Command::new(binary("debian/etcd-server/usr/bin/etcd"));
            // etcd would otherwise use a proxy from the environment.
            etcd.env_clear().current_dir(&self.dir);
            etcd.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
            *process = Some(Background::start(
                etcd.args(line.split_whitespace()).args(self.flags.split_whitespace()),
            ));
        }
        eventually("every member has a leader", || self.try_ctl("endpoint health").status == 0);
    }

    pub fn stop(&mut self) {
        self.members = Default::default();
    }

    /// Stops the cluster and deletes its data.
    pub fn wipe(&mut self) {
        self.stop();
        (0..3).for_each(|member| {
            fs::remove_dir_all(self.dir.join(format!("m{member}.etcd"))).unwrap()
        });
    }

    pub fn try_ctl(&self, line: &str) -> Ran {
        let running = endpoints("127.0.0.1")
            .into_iter()
            .zip(&self.members)
            .filter(|(_, process)| process.is_some());
        let mut etcdctl = Command::new(binary("debian/etcd-client/usr/bin/etcdctl"));
        etcdctl.args(["--cacert", "ca.pem", "--cert", "root.pem", "--key", "root.key"]);
        etcdctl.args(running.map(|(endpoint, _)| format!("--endpoints={endpoint}")));
        Ran::of(etcdctl.args(line.split_whitespace()).env_clear().current_dir(&self.dir))
    }

    #[track_caller]
    pub fn ctl(&self, line: &str) -> String {
        self.try_ctl(line).ok().stdout
    }
}

/// A fleet member: a daemon in a peer's namespace, which filters the peer's end of the link.
pub struct Host {
    pub daemon: Daemon,
    pub peer: Peer,
    /// The start of its config, which ends in the `[fleet]` section. The `config` given to `start`
    /// is appended, and so can add keys to that section.
    pub fleet: String,
}

impl Deref for Host {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl Host {
    /// Starts a host named `edge-NUMBER`.
    pub fn start(lab: &Lab, number: u8, config: &str) -> Self {
        let (peer, dir) = (lab.peer(number), lab.dir().join(format!("edge-{number}")));
        fs::create_dir(&dir).unwrap();
        let fleet = format!(
            "[interfaces.wire]\n[fleet]\nendpoints = {:?}\nname = 'edge-{number}'\n\
             ca = '../ca.pem'\ncert = '../edge.pem'\nkey = '../edge.key'\n",
            endpoints(&peer.address(1).to_string())
        );
        let mut daemon = Daemon::in_folder(&dir, &format!("{fleet}{config}"));
        // Mount its bpffs in the lab's namespace, so that its pins survive a restart of the daemon.
        let pins = dir.join("pins");
        fs::create_dir(&pins).unwrap();
        crate::run(&format!("mount -t bpf bpf {}", pins.display()));
        let script = r#"mount -t sysfs sysfs /sys && mount --bind "$0" /sys/fs/bpf && exec "$@""#;
        let namespace = format!("--net={}", peer.namespace.path());
        let enter =
            ["nsenter", &namespace, "unshare", "--mount", "sh", "-c", script].map(PathBuf::from);
        daemon.launcher.splice(..0, enter.into_iter().chain([pins]));
        daemon.resume();
        Self { daemon, peer, fleet }
    }

    pub fn is_connected(&self) -> bool {
        self.json("status")["fleet"]["endpoint"].is_string()
    }

    pub fn drops(&self, source: &str) -> bool {
        self.program("wire").verdict(&Packet::default().from(source).bytes()) == Program::DROP
    }

    pub fn metrics(&self) -> Metrics {
        self.peer.namespace.inside(|| self.daemon.metrics())
    }
}

impl Drop for Host {
    /// Unmounts the bpffs, which would keep the lab's folder from being removed.
    fn drop(&mut self) {
        self.daemon.kill();
        let _ = nix::mount::umount2(&self.path("pins"), nix::mount::MntFlags::MNT_DETACH);
    }
}

/// A cluster and three hosts that are connected to it.
pub fn start(lab: &Lab, configs: [&str; 3]) -> (Cluster, [Host; 3]) {
    let cluster = Cluster::start(lab);
    let hosts = [0, 1, 2].map(|number| Host::start(lab, number, configs[usize::from(number)]));
    eventually("all hosts are connected", || hosts.iter().all(Host::is_connected));
    (cluster, hosts)
}
