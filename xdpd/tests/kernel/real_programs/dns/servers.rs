//! Configures and starts NSD and Unbound.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use nix::sys::signal::Signal;
use xdpd_lab::{Background, Namespace, eventually, within};

use super::messages::{ask_over_udp, query};
use crate::real_programs::harness::clients::{client_address, crowd, three_tries};
use crate::real_programs::harness::debian;
use crate::real_programs::harness::site::{HOST, Site};

pub const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::from_octets(HOST)), 53);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A root zone, so that the server has an answer for every name.
const ZONE: &str = "\
. 60 SOA ns.example. admin.example. 1 60 60 60 60
. 60 NS ns.example.
ns.example. 60 A 198.18.0.1
*.example. 60 A 192.0.2.1
";

/// NSD on port 53 of the host, over UDP and TCP.
pub struct Nsd(Background);

impl Nsd {
    pub fn start(site: &Site) -> Self {
        site.enable_ipv6();
        site.lab.write("root.zone", ZONE);
        let dir = site.lab.dir().display();
        // NSD's own rate limit is off, so that only xdpd drops or truncates.
        let config = format!(
            "server:
                ip-address: 198.18.0.1\nip-address: 2001:db8::1\nrrl-ratelimit: 0
                username: \"\"\ndatabase: \"\"\npidfile: \"\"\nzonesdir: {dir}\nxfrdir: {dir}
                zonelistfile: zone.list\nxfrdfile: xfrd.state
            remote-control:\ncontrol-enable: no
            zone:\nname: .\nzonefile: root.zone\n"
        );
        let mut command = debian::program("nsd", "usr/sbin/nsd");
        command.args(["-d", "-c"]).arg(site.lab.write("nsd.conf", config));
        let nsd = Self(Background::start(&mut command));
        wait_for_answers();
        nsd
    }
}

impl Drop for Nsd {
    /// Lets NSD end its child processes, which would outlive a SIGKILL.
    fn drop(&mut self) {
        self.0.signal(Signal::SIGTERM);
        within(Duration::from_secs(5), || !matches!(self.0.child.try_wait(), Ok(None)));
    }
}

/// Asks from the host itself, so that xdpd sees nothing of it.
fn wait_for_answers() {
    eventually("the DNS server answers", || {
        let answer = ask_over_udp(SERVER.ip(), SERVER, &query(), Duration::from_millis(100));
        answer.is_ok_and(|answer| answer.has_address())
    });
}

fn start_unbound(site: &Site, name: &str, settings: &str) -> Background {
    let config = format!(
        "server:
            username: \"\"\nchroot: \"\"\npidfile: \"\"\ndirectory: {}\nuse-syslog: no
            do-ip6: no\nmodule-config: iterator\n{settings}\n",
        site.lab.dir().display()
    );
    let mut command = debian::program("unbound", "usr/sbin/unbound");
    let unbound = Background::start(command.args(["-d", "-c"]).arg(site.lab.write(name, config)));
    unbound.says("start of service");
    unbound
}

/// A server on the host whose TCP port is closed. It is Unbound, since NSD always opens both.
pub fn start_server_without_tcp(site: &Site) -> Background {
    let settings = "interface: 198.18.0.1\ndo-tcp: no\naccess-control: 0.0.0.0/0 allow
        local-zone: example. redirect\nlocal-data: \"example. A 192.0.2.1\"";
    let server = start_unbound(site, "server.conf", settings);
    wait_for_answers();
    server
}

/// Unbound as a client on the Internet. It asks the host about every name under `example.`.
pub struct Resolver<'a> {
    internet: &'a Namespace,
    address: SocketAddr,
    _process: Background,
}

impl<'a> Resolver<'a> {
    /// Starts a resolver whose queries come from the address of the client with that number.
    pub fn start(site: &'a Site, number: u16) -> Self {
        let (port, source) = (5300 + number, client_address(number.into()));
        let settings = format!(
            "interface: 127.0.0.1@{port}\noutgoing-interface: {source}\nqname-minimisation: no
            stub-zone:\nname: example.\nstub-addr: 198.18.0.1"
        );
        let internet = site.internet();
        let _process = internet.inside(|| start_unbound(site, &format!("{port}.conf"), &settings));
        Self { internet, address: SocketAddr::new(LOOPBACK, port), _process }
    }

    /// Asks for `count` new names over `duration`, and returns how many were resolved.
    pub fn resolve(&self, count: usize, duration: Duration) -> usize {
        let ask = |_| ask_over_udp(LOOPBACK, self.address, &query(), three_tries());
        let answers = self.internet.inside(|| crowd(0..count, duration, ask));
        answers.iter().flatten().filter(|answer| answer.has_address()).count()
    }
}
