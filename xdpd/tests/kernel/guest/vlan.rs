//! State and cookies on a VLAN device, with xdpd on the port below it.

use std::net::{TcpListener, UdpSocket};

use xdpd_lab::run;

use crate::connections::cookies::{WEB, connect_by_cookie};
use crate::connections::network::{DENY, sysctl, with_timeout};
use crate::support::testbed::{Testbed, transfer};

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn cookies_and_replies_keep_their_tags() {
    let bed = Testbed::new(1, &format!("{DENY}{WEB}"));
    let add_vlan = |device: &str, host: u8| {
        run(&format!("ip link add link {device} name tagged up type vlan id 5"));
        run(&format!("ip address add 198.18.9.{host}/24 dev tagged"));
    };
    let far = &bed.peers[0].namespace;
    add_vlan("eth0", 1);
    far.inside(|| add_vlan("wire", 2));
    sysctl("ipv4/tcp_syncookies", "2");
    let listener = TcpListener::bind("0.0.0.0:80").unwrap();
    connect_by_cookie(far, &listener, [198, 18, 9, 1].into());
    bed.expect("syncookies_sent_total", 1);
    transfer(far, &listener, [198, 18, 9, 1].into(), 300_000);

    let server = far.inside(|| with_timeout(UdpSocket::bind("198.18.9.2:53").unwrap()));
    let client = with_timeout(UdpSocket::bind("0.0.0.0:0").unwrap());
    client.send_to(b"question", "198.18.9.2:53").unwrap();
    server.send_to(&[1; 3000], server.recv_from(&mut [0; 8]).unwrap().1).unwrap();
    assert_eq!(client.recv(&mut [0; 4000]).unwrap(), 3000);
    bed.expect("dropped_packets_total", 0);
}
