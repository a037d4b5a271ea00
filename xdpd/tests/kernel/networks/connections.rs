//! `state`, `known` and `syncookies` for connections that only pass through.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use xdpd_lab::attack::{Errand, Family, Flood, Forwarding, Victim, customer};
use xdpd_lab::{eventually, run};

use super::for_each;
use crate::connections::network::assert_delivers;
use crate::guard::{SECOND, stops};
use crate::real_programs::harness::clients::connect_from;

fn connect(
    victim: &Victim,
    listener: &TcpListener,
    client: IpAddr,
    server: IpAddr,
) -> [TcpStream; 2] {
    let server = SocketAddr::new(server, listener.local_addr().unwrap().port());
    [
        victim.peer.namespace.inside(|| connect_from(client, server)).unwrap(),
        listener.accept().unwrap().0,
    ]
}

#[needs(host_tools)]
#[test]
fn default_deny_lets_in_only_the_answers_to_what_xdpd_has_forwarded() {
    for_each(
        [
            (Forwarding::Forward, "forward:eth1"),
            (Forwarding::Route, "route"),
            (Forwarding::Tagged, "forward:near"),
        ],
        |(forwarding, action)| {
            let rule = format!(
                "[[rules]]\nname = 'unasked'\ninterfaces = 'eth0'\nstate = ['none', 'listening']\naction = 'drop'\n\
                            [[rules]]\nname = 'replies'\ninterfaces = 'eth0'\nstate = 'established'\naction = '{action}'"
            );
            let (start, mut victim) = (Instant::now(), Victim::behind(forwarding, &rule));
            eventually("there were downloads and lookups", || {
                victim.clients.tally(start).done > 60
            });
            victim.clients.stop();
            let failed = victim.clients.tally(start).failed;
            assert!(failed.contains(&Errand::TcpRequest) && failed.contains(&Errand::UdpRequest));
            assert!(
                !failed.contains(&Errand::Download) && !failed.contains(&Errand::Lookup),
                "{failed:?}"
            );
            victim.daemon.expect_balance();
        },
    );
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_connection_that_is_older_than_the_guard_survives_a_flood_of_stray_segments() {
    for_each([Forwarding::Bridge, Forwarding::Forward], |forwarding| {
        let mut victim = Victim::behind(forwarding, "threshold = '4000/s'");
        victim.rate = 10_000;
        victim.drop_in_silence();
        let listener = victim.server.inside(|| TcpListener::bind("[::]:0")).unwrap();
        let [old_client, new_client] = [(); 2].map(|()| Family::V4.new_real_address());
        let server = victim.peer.address(1).into();
        let [near, far] = connect(&victim, &listener, old_client, server);
        victim.daemon.ctl("guard set --mode enforce");
        let flood = Flood::named("ACKs at the service");
        stops(&victim, "a flood of ACKs", &flood);
        victim.during(&flood, || {
            assert_delivers(&near, &far);
            assert_delivers(&far, &near);
            let _new = connect(&victim, &listener, new_client, server);
        });
        assert_eq!(victim.daemon.json(&format!("why {new_client}"))["known"], true);
    });
}

/// The clients are behind NAT that drops what conntrack calls invalid.
#[also_on(linux_6_1)]
#[test]
fn syncookies_challenges_a_flood_for_another_host_and_keeps_the_options() {
    const STRICT_NAT: &str = "table ip strict {
        chain incoming { type filter hook input priority filter; ct state invalid drop; }
        chain outgoing { type filter hook output priority filter; ct state invalid drop; }
        chain translate { type nat hook postrouting priority srcnat;
            ip saddr 11.77.0.0/16 snat ip prefix to ip saddr map { 11.77.0.0/16 : 12.77.0.0/16 }; }
    }";
    for_each([Forwarding::Kernel, Forwarding::Forward], |forwarding| {
        let mut victim = Victim::behind(
            forwarding,
            "[[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 443\nsyncookies = true\naction = 'continue'",
        );
        victim.clients.stop();
        victim.peer.namespace.inside(|| victim.lab.load_nftables(STRICT_NAT));
        let listener = victim.server.inside(|| TcpListener::bind("[::]:443")).unwrap();
        let count = |name: &str| {
            victim.daemon.metrics().sum(&format!("challenges_{name}_total kind=syn_proof"))
        };
        let client = |number: u8| IpAddr::from([11, 77, 0, number]);
        drop(connect(&victim, &listener, client(1), customer(5)));
        assert_eq!(count("sent"), 0, "a client was challenged without a flood");

        let flood = Flood::aimed(|_| customer(5), Flood::syns(443..444));
        let ([near, far], residue) = victim.during_waves(&[flood.at(1000)], || {
            eventually("the flood is challenged", || count("sent") > 100);
            // A few SYNs a second are not challenged.
            let mut connections =
                (2..50).map(|number| connect(&victim, &listener, client(number), customer(5)));
            (
                connections
                    .find(|_| count("passed") > 0)
                    .expect("no client has passed a SYN proof"),
                victim.residue(SECOND),
            )
        });
        assert!(residue < 0.25, "{residue} of the flood passes");
        assert_delivers(&near, &far);
        let address = far.peer_addr().unwrap();
        assert!(address.ip().to_canonical().to_string().starts_with("12.77."), "no NAT: {address}");
        let socket = victim
            .server
            .inside(|| run(&format!("ss -tino state established dport = :{}", address.port())));
        assert!(
            ["wscale:", " sack ", " ts "].iter().all(|option| socket.contains(option)),
            "{socket}"
        );
    });
}
