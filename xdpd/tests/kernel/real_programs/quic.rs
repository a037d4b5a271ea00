//! HTTP/3 uploads between ngtcp2's example client and server.

use std::fs::{self, File};
use std::time::Instant;

use xdpd_lab::{Background, Peer, certificates, eventually, kernel_counter, run};

use super::harness::clients::mbit_per_second;
use super::harness::debian;
use super::harness::site::{OFF_THEN_ON, Site, THRESHOLD_MBIT};

const UPLOAD_BYTES: u64 = 30_000_000;
const RECEIPT: &str = "thank you";

fn start_server(site: &Site) -> Background {
    certificates::authority(&site.lab, "server");
    site.lab.write("receipt", RECEIPT);
    let mut command = debian::program("ngtcp2-server", "usr/sbin/gtlsserver");
    command.args("--quiet --htdocs=. 198.18.0.1 443 server.key server.pem".split(' '));
    let server = Background::start(command.current_dir(site.lab.dir()));
    eventually("the QUIC server listens", || run("ss -uln").contains(":443"));
    server
}

/// Has all the clients upload `bytes` at the same time. The server sends its receipt only once it
/// has the whole upload.
fn upload(site: &Site, clients: &[Peer], bytes: u64) {
    File::create(site.path("upload")).unwrap().set_len(bytes).unwrap();
    let start = |client: &Peer| {
        let folder = site.path(&client.device);
        fs::create_dir(&folder).unwrap();
        let mut command = debian::program("ngtcp2-client", "usr/bin/gtlsclient");
        command.args(["--quiet", "--timeout=5s", "--exit-on-all-streams-close", "--download=."]);
        command.args(["--http-method=POST", "--data=../upload"]);
        command.args(["198.18.0.1", "443", "https://198.18.0.1/receipt"]).current_dir(&folder);
        (client.namespace.inside(|| Background::start(&mut command)), folder)
    };
    for (process, folder) in clients.iter().map(start).collect::<Vec<_>>() {
        let ran = process.finish().ok();
        let receipt = fs::read_to_string(folder.join("receipt")).unwrap_or_default();
        assert_eq!(receipt, RECEIPT, "{ran:?}");
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn ten_new_clients_upload_at_once() {
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, "");
        let _server = start_server(&site);
        let clients: Vec<_> =
            (10..=20).map(|number| site.machine_behind(site.internet(), number)).collect();
        let (earlier, new) = clients.split_at(1);
        upload(&site, earlier, 1000);

        let start = Instant::now();
        upload(&site, new, UPLOAD_BYTES);
        let rate = mbit_per_second(10 * UPLOAD_BYTES, start.elapsed());
        let (received, lost) = (kernel_counter("IpExtInOctets"), kernel_counter("UdpRcvbufErrors"));
        println!("{guard:?}: {rate:.0} Mbit/s, and the server's socket lost {lost} packets");
        site.assert_untouched();
        assert!(received > 10 * UPLOAD_BYTES, "only {received} bytes arrived");
        assert!(rate > THRESHOLD_MBIT, "the uploads stayed below the guard's threshold");
    }
}
