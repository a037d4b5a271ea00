//! Downloads as real servers send them, and requests through the proxy in the environment.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fs, thread};

use xdpd_lab::attack::Flood;
use xdpd_lab::{Daemon, Ran, Web, eventually};

use crate::guard::{REFLECTION, victim};
use crate::support::probe::problems;
use crate::support::testbed::Testbed;

const LIST: &[u8] = b"203.0.113.1\n203.0.113.2\n";
const DATABASE: &[u8] = include_bytes!("../../../lists/tests/list/faults/empty-records.mmdb");
const SOCKS_ADDRESS: &str = "127.0.0.1:1080";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Starts the stopped daemon, with no proxy variables except those in `variables`.
fn start_with(daemon: &mut Daemon, variables: &[&str]) {
    let names = ["all_proxy", "https_proxy", "http_proxy", "no_proxy"].into_iter();
    let unset = names.flat_map(|name| [format!("-u{name}"), format!("-u{}", name.to_uppercase())]);
    let set = variables.iter().map(ToString::to_string);
    let env = ["env".into()].into_iter().chain(unset).chain(set).map(Into::into);
    let usual_launcher = daemon.launcher.clone();
    daemon.launcher.splice(..0, env);
    daemon.resume();
    daemon.launcher = usual_launcher;
}

/// Starts a SOCKS5 proxy that connects every client to port 80 of the lab. The channel gives each
/// destination that a client asked for.
fn start_socks_proxy() -> Receiver<String> {
    fn serve(mut client: TcpStream, destinations: mpsc::Sender<String>) -> io::Result<()> {
        let take = |mut client: &TcpStream, count: u8| {
            let mut bytes = vec![0; count.into()];
            client.read_exact(&mut bytes).map(|()| bytes)
        };
        take(&client, take(&client, 2)?[1])?;
        client.write_all(&[5, 0])?;
        let host = match take(&client, 4)?[3] {
            1 => take(&client, 4)?.iter().map(u8::to_string).collect::<Vec<_>>().join("."),
            _ => String::from_utf8(take(&client, take(&client, 1)?[0])?).unwrap(),
        };
        take(&client, 2)?;
        let _ = destinations.send(host);
        let mut server = TcpStream::connect("127.0.0.1:80")?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        let (mut request, mut upstream) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || io::copy(&mut request, &mut upstream));
        io::copy(&mut server, &mut client).map(drop)
    }
    let listener = TcpListener::bind(SOCKS_ADDRESS).unwrap();
    let (sender, destinations) = mpsc::channel();
    thread::spawn(move || {
        for client in listener.incoming().map_while(Result::ok) {
            let sender = sender.clone();
            thread::spawn(move || serve(client, sender));
        }
    });
    destinations
}

#[needs(host_tools)]
#[test]
fn a_database_in_a_tar_gz_loads_from_a_url_and_from_a_file() {
    let config = "
        sets.fetched = { urls = ['http://127.0.0.1/download?suffix=tar.gz'], format = 'mmdb' }
        sets.read = { files = ['www/download'], format = 'mmdb' }";
    let mut bed = Testbed::stopped(1, config);
    let _web = Web::start(&bed.lab, "");
    fs::create_dir(bed.path("Example_20300131")).unwrap();
    bed.lab.write("Example_20300131/COPYRIGHT.txt", "Database and contents (c) 2030\n");
    bed.lab.write("Example_20300131/LICENSE.txt", "Use is governed by a licence.\n");
    bed.lab.write("Example_20300131/Example.mmdb", DATABASE);
    let mut tar = Command::new("tar");
    Ran::of(tar.args(["-czf", "www/download", "Example_20300131"]).current_dir(bed.lab.dir())).ok();
    start_with(&mut bed.daemon, &[]);
    bed.ctl("reload --set fetched");
    bed.ctl("set load loaded www/download --format mmdb");
    for set in ["fetched", "read", "loaded"] {
        assert_eq!(bed.entries(set), 1, "{set}");
        bed.ctl(&format!("set test {set} 192.0.2.255"));
    }
}

#[needs(host_tools)]
#[test]
fn a_list_loads_however_it_is_gzipped_labelled_or_redirected() {
    let names = ["compressed/a.gz", "labelled/a.gz", "labelled/a.txt", "moved/latest"];
    let set = |(number, name)| format!("sets.s{number}.urls = ['http://127.0.0.1/{name}']\n");
    let mut bed = Testbed::stopped(1, &names.iter().enumerate().map(set).collect::<String>());
    let directives = "
        location /compressed/ { alias www/; gzip on; gzip_types *; gzip_min_length 1; }
        location /labelled/ { alias www/; add_header Content-Encoding gzip; }
        location /moved/ { return 302 '../drop list [é].txt?ids[]=1|2'; }";
    let web = Web::start(&bed.lab, directives);
    web.publish("a.gz", gzip(LIST));
    web.publish("a.txt", LIST);
    web.publish("drop list [é].txt", LIST);
    start_with(&mut bed.daemon, &[]);
    for (number, name) in names.iter().enumerate() {
        bed.ctl(&format!("reload --set s{number}"));
        assert_eq!(bed.entries(&format!("s{number}")), 2, "{name}");
    }
}

#[needs(host_tools)]
#[test]
fn feeds_and_crowdsec_go_through_a_socks_proxy_except_for_no_proxy() {
    let config = "
        sets.proxied.urls = ['http://lists.example/a.txt', 'http://127.0.0.2/a.txt']
        sets.direct.urls = ['http://127.9.0.1/a.txt', 'http://lists.corp.example/a.txt']
        sets.bans.crowdsec = { url = 'http://crowdsec.example', key_file = 'key' }";
    let mut bed = Testbed::stopped(1, config);
    bed.lab.write("key", "s3cr3t");
    bed.override_file("/etc/hosts", "127.0.0.1 localhost lists.corp.example\n");
    let (web, destinations) = (Web::start(&bed.lab, ""), start_socks_proxy());
    web.publish("a.txt", LIST);
    let proxy = format!("ALL_PROXY=socks5h://{SOCKS_ADDRESS}");
    start_with(&mut bed.daemon, &[&proxy, "NO_PROXY=corp.example, 127.9.0.0/16"]);
    ["proxied", "direct"].iter().for_each(|set| drop(bed.ctl(&format!("reload --set {set}"))));
    eventually("CrowdSec is asked", || web.requests().concat().contains("/v1/decisions"));
    let mut asked: Vec<_> = destinations.try_iter().collect();
    asked.sort();
    asked.dedup();
    assert_eq!(asked, ["127.0.0.2", "crowdsec.example", "lists.example"]);
}

#[needs(host_tools)]
#[test]
fn a_proxy_that_is_mistyped_or_down_is_never_bypassed() {
    let config = "
        sets.feed.urls = ['http://127.0.0.1/a.txt']
        sets.remote.crowdsec = { url = 'http://crowdsec.example', key_file = 'key' }
        sets.local.crowdsec = { url = 'http://127.0.0.3', key_file = 'local-key' }";
    let mut bed = Testbed::stopped(1, config);
    bed.lab.write("local-key", "l0cal");
    bed.lab.write("key", "s3cr3t");
    bed.override_file("/etc/hosts", "127.0.0.1 localhost crowdsec.example\n");
    let web = Web::start(&bed.lab, "");
    web.publish("a.txt", LIST);
    for (variable, cause) in [
        ("ALL_PROXY=socks5://me:hunter2@127.0.0.1:1080", "through the proxy in ALL_PROXY"),
        ("https_proxy=127.0.0.1:3128", "through the proxy in https_proxy"),
        ("ALL_PROXY=sock5://me:hunter2@127.0.0.1", "ALL_PROXY is not a proxy that xdpd can use"),
        ("HTTP_PROXY=http://me:hunter2 @127.0.0.1", "HTTP_PROXY is not a proxy that xdpd can use"),
    ] {
        let earlier_requests = web.requests().len();
        start_with(&mut bed.daemon, &[variable]);
        bed.try_ctl("reload --set feed").ends(1, &[cause]);
        eventually("both failures show", || problems(&bed).matches(cause).count() == 2);
        // A CrowdSec on the host itself is never asked through a proxy.
        eventually("the local CrowdSec is asked", || web.requests().len() > earlier_requests);
        assert!(!(problems(&bed) + &bed.log()).contains("hunter2"));
        bed.daemon.stop();
    }
    let requests = web.requests();
    assert!(requests.iter().all(|request| request.starts_with("127.0.0.3 ")), "{requests:?}");
}

#[needs(host_tools)]
#[test]
fn the_webhook_goes_through_the_proxy() {
    let mut victim = victim("mode = 'report'\nwebhook = 'http://127.0.0.2/xdpd'");
    let destinations = start_socks_proxy();
    victim.daemon.stop();
    start_with(&mut victim.daemon, &[&format!("ALL_PROXY=socks5://{SOCKS_ADDRESS}")]);
    victim.during(&Flood::named(REFLECTION), || {
        assert_eq!(destinations.recv_timeout(Duration::from_secs(30)).unwrap(), "127.0.0.2");
    });
}
