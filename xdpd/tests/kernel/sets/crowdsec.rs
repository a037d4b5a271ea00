//! xdpd as a bouncer for Debian's CrowdSec, which runs here without the central API.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use serde_json::{Value, json};
use xdpd_lab::{Background, Daemon, Ran, Web, binary, eventually};

use crate::sets::holders::holdings;
use crate::support::probe::problems;
use crate::support::testbed::Testbed;

const CONFIG: &str = "
    [interfaces.eth0]
    [sets.block]
    exclude = ['203.0.113.200']
    crowdsec = { url = 'http://127.0.0.1:8080', key_file = 'bouncer.key', poll = '1s' }";

fn command(bed: &Testbed, program: &str, line: &str) -> Command {
    let mut command = Command::new(binary(&format!("debian/crowdsec/usr/bin/{program}")));
    command.args(["-c", "crowdsec.yaml"]).args(line.split_whitespace());
    command.env_clear().current_dir(bed.lab.dir());
    command
}

#[track_caller]
fn cscli(bed: &Testbed, line: &str) -> String {
    Ran::of(&mut command(bed, "cscli", line)).ok().stdout
}

/// Sets up CrowdSec's config and a bouncer key. Starts neither CrowdSec nor the daemon.
fn prepared() -> Testbed {
    let bed = Testbed::stopped(1, CONFIG);
    let dir = bed.lab.dir().display();
    fs::create_dir(bed.path("hub")).unwrap();
    bed.lab.write("hub/.index.json", "{}");
    bed.lab.write("profiles.yaml", "name: none\nfilters: ['false']\n");
    ["simulation.yaml", "credentials.yaml"].iter().for_each(|name| drop(bed.lab.write(name, "")));
    let config = format!(
        "common: {{ log_media: stdout, log_level: warning, working_dir: . }}
config_paths: {{ config_dir: {dir}, data_dir: {dir}, hub_dir: {dir}/hub, index_path: {dir}/hub/.index.json }}
cscli: {{ output: raw }}
db_config: {{ type: sqlite, db_path: {dir}/crowdsec.db, use_wal: true }}
api:
  client: {{ credentials_path: {dir}/credentials.yaml }}
  server: {{ listen_uri: '127.0.0.1:8080', profiles_path: {dir}/profiles.yaml }}
prometheus: {{ enabled: false }}
"
    );
    bed.lab.write("crowdsec.yaml", config);
    cscli(&bed, "machines add lab --password secret");
    bed.lab.write("bouncer.key", cscli(&bed, "bouncers add xdpd") + "\n");
    bed
}

fn serve(bed: &Testbed) -> Background {
    let server = Background::start(&mut command(bed, "crowdsec", "-no-cs"));
    eventually("CrowdSec listens", || TcpStream::connect("127.0.0.1:8080").is_ok());
    server
}

fn wait_for_entries(bed: &Testbed, entries: u64) {
    eventually(&format!("the set has {entries} entries"), || bed.entries("block") == entries);
}

#[needs(host_tools, little_cpu)]
#[test]
fn decisions_come_and_go_and_an_outage_or_a_bad_key_keeps_them() {
    let mut bed = prepared();
    let server = serve(&bed);
    bed.daemon.resume();
    eventually("it has polled", || bed.json("status")["feeds"][0]["last_success_at"].is_string());
    for decision in [
        "--ip 198.51.100.2 --type captcha",
        "--scope country --value NZ",
        "--range 0.0.0.0/1",
        "--ip 198.51.100.1 --reason probing",
        "--range 203.0.113.0/24",
        "--ip 2001:db8::1",
    ] {
        cscli(&bed, &format!("decisions add {decision}"));
    }
    wait_for_entries(&bed, 3);
    bed.drops_only(
        &["198.51.100.1", "203.0.113.1", "2001:db8::1"],
        &["198.51.100.2", "203.0.113.200", "11.0.0.1"],
    );
    let why = bed.json("why 198.51.100.1");
    assert_eq!(holdings(&why["holdings"]), ["block 198.51.100.1 crowdsec probing (cscli)"]);
    assert!(
        why["holdings"][0]["expires_at"].is_string()
            && bed.log().contains("wider than min_prefix4")
    );

    bed.ctl("block 198.51.100.1");
    cscli(&bed, "decisions delete --ip 198.51.100.1");
    wait_for_entries(&bed, 3);
    cscli(&bed, "decisions add --ip 198.51.100.3 --duration 5s");
    [4, 3].into_iter().for_each(|entries| wait_for_entries(&bed, entries));
    bed.drops_only(&["198.51.100.1"], &["198.51.100.3"]);

    let key = fs::read(bed.path("bouncer.key")).unwrap();
    bed.lab.write("bouncer.key", "wrong");
    eventually("the key is reported", || problems(&bed).contains("it refused the key"));
    cscli(&bed, "decisions delete --ip 2001:db8::1");
    drop(server);
    bed.lab.write("bouncer.key", key);
    bed.daemon.reboot();
    eventually("the outage is reported", || problems(&bed).contains("Connection refused"));
    assert_eq!(bed.metrics().sum("feed_failing set=block"), 1);
    bed.drops_only(&["203.0.113.1", "2001:db8::1"], &[]);

    let _server = serve(&bed);
    eventually("it has caught up", || problems(&bed).is_empty());
    bed.drops_only(&["203.0.113.1"], &["2001:db8::1"]);
}

#[needs(host_tools)]
#[test]
fn a_hundred_thousand_decisions_arrive_during_their_import_and_at_a_start() {
    let mut bed = prepared();
    let _server = serve(&bed);
    bed.daemon.resume();
    let rows =
        (0..100_000).map(|number| format!("{},24h\n", Ipv4Addr::from((11 << 24) + number * 7)));
    bed.lab.write("decisions.csv", "value,duration\n".to_owned() + &rows.collect::<String>());
    // Debian's CrowdSec can fail its last step when any bouncer polls. The decisions are stored by then.
    let import = Ran::of(&mut command(&bed, "cscli", "decisions import -i decisions.csv"));
    if !import.stderr.contains("error while updating decisions: database is locked") {
        import.ok();
    }
    wait_for_entries(&bed, 100_000);
    bed.daemon.stop();
    fs::remove_dir_all(bed.path("state")).unwrap();
    bed.configure(&CONFIG.replace("1s", "1h"));
    bed.daemon.resume();
    wait_for_entries(&bed, 100_000);
    bed.drops_only(&["11.0.0.0", "11.10.174.89"], &["11.0.0.1"]);
    assert_eq!(bed.ctl("reload --set block").stdout, "unchanged\n");
}

/// Imitates a newer CrowdSec with nginx, since Debian's is too old to have the faults that these
/// tests need.
fn fake_crowdsec(stream: &str) -> (Testbed, Web) {
    let mut bed = Testbed::stopped(1, &CONFIG.replace(":8080", ""));
    bed.lab.write("bouncer.key", "key");
    let web = Web::start(
        &bed.lab,
        &format!(
            "location = /v1/decisions {{ try_files /all =500; }}
             location = /v1/decisions/stream {{ {stream} }}"
        ),
    );
    web.publish("all", bans(&["198.51.100.1", "198.51.100.2"]));
    bed.daemon.resume();
    wait_for_entries(&bed, 2);
    (bed, web)
}

fn bans(addresses: &[&str]) -> String {
    let ban = |address| json!({ "type": "ban", "scope": "Ip", "value": address, "duration": "4h" });
    addresses.iter().map(ban).collect::<Value>().to_string()
}

#[needs(host_tools)]
#[test]
fn a_database_fault_that_the_stream_hides_lifts_no_ban() {
    let (mut bed, web) = fake_crowdsec("try_files /changes =403;");
    fs::remove_file(bed.path("www/all")).unwrap();
    eventually("the stream has refused", || web.requests().concat().contains("stream 403"));
    web.publish("changes", r#"{"new": [], "deleted": []}"#);
    for restart in [|_: &mut Daemon| {}, Daemon::reboot] {
        restart(&mut bed.daemon);
        eventually("the fault shows", || problems(&bed).contains("500"));
        bed.drops_only(&["198.51.100.1", "198.51.100.2"], &[]);
    }
    // This is how the server says that it has no decisions.
    web.publish("all", "null");
    wait_for_entries(&bed, 0);
}

#[needs(host_tools)]
#[test]
fn bans_load_and_follow_however_many_decisions_have_expired() {
    let (bed, web) = fake_crowdsec("try_files /changes =404;");
    let expired = bans(&["192.0.2.1"]).trim_matches(['[', ']']).to_owned() + ",";
    web.publish("changes", format!(r#"{{"new": [], "deleted": [{}"#, expired.repeat(600_000)));
    eventually("that is read", || web.requests().concat().contains("changes 200"));
    web.publish("all", bans(&["198.51.100.3"]));
    wait_for_entries(&bed, 1);
    bed.drops_only(&["198.51.100.3"], &["198.51.100.1"]);
    eventually("it is healthy", || problems(&bed).is_empty());
}

/// CrowdSec writes to its database for each poll of the stream, which can make an import fail.
#[needs(host_tools)]
#[test]
fn the_stream_is_left_alone_while_an_import_may_be_running() {
    let (bed, web) = fake_crowdsec("try_files /changes =404;");
    let imported: Vec<_> = (0..2000).map(|n| Ipv4Addr::from((11 << 24) + n).to_string()).collect();
    web.publish("all", bans(&imported.iter().map(String::as_str).collect::<Vec<_>>()));
    wait_for_entries(&bed, 2000);
    web.publish("changes", r#"{"new": [], "deleted": []}"#);
    let before = web.requests().len();
    eventually("it has asked three more times", || web.requests().len() >= before + 3);
    let later = &web.requests()[before..];
    assert!(later.iter().all(|request| request.contains("/all 200")), "{later:?}");
}
