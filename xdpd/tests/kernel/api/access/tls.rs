//! The API over TCP.

use std::fs;
use std::net::TcpStream;

use tonic::Code;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use xdpd_lab::{Daemon, Lab, Ran, eventually};
use xdpd_proto::v1::change::Change as Step;
use xdpd_proto::v1::xdpd_client::XdpdClient;
use xdpd_proto::v1::{AddEntriesRequest, ApplyRequest, Change, GetStatusRequest, ResetRequest};

use super::assert_logged;
use super::certificates::{self, SERVER, authority, issue};
use crate::support::probe::{is_member, revision};
use crate::support::testbed::Testbed;

fn ctl_as(daemon: &Daemon, name: &str, line: &str) -> Ran {
    daemon.try_ctl(&format!(
        "--server {SERVER} --ca ca.pem --cert {name}.pem --key {name}.key {line}"
    ))
}

async fn connect(daemon: &Daemon, name: Option<&str>) -> Option<XdpdClient<Channel>> {
    let read = |file: &str| fs::read(daemon.path(file)).unwrap();
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read("ca.pem")));
    if let Some(name) = name {
        let (cert, key) = (read(&format!("{name}.pem")), read(&format!("{name}.key")));
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    let endpoint = Endpoint::from_shared(format!("https://{SERVER}")).unwrap();
    endpoint.tls_config(tls).unwrap().connect().await.ok().map(XdpdClient::new)
}

async fn is_served(client: Option<XdpdClient<Channel>>) -> bool {
    let Some(mut client) = client else { return false };
    client.get_status(GetStatusRequest {}).await.is_ok()
}

#[tokio::test]
async fn only_a_listed_subject_of_our_authority_gets_in() {
    let lab = Lab::enter();
    let api = certificates::set_up(&lab);
    let daemon = Daemon::start(&lab, "");
    assert!(TcpStream::connect(SERVER).is_err());
    daemon.configure(&format!("api.listen = '{SERVER}'"));
    daemon.try_ctl("reload").ends(1, &["cert"]);
    assert!(TcpStream::connect(SERVER).is_err());

    daemon.reload(&api);
    assert!(is_served(connect(&daemon, Some("reader")).await).await);
    assert!(!is_served(connect(&daemon, None).await).await);
    assert!(!is_served(XdpdClient::connect(format!("http://{SERVER}")).await.ok()).await);

    authority(&lab, "strangers");
    issue(&lab, "strangers", "stranger", "/CN=admin");
    issue(&lab, "ca", "unlisted", "/CN=administrator");
    issue(&lab, "ca", "two-names", "/CN=admin/CN=other");
    for name in ["stranger", "unlisted", "two-names"] {
        ctl_as(&daemon, name, "block 10.0.0.1").ends(3, &[]);
    }
    assert!(!is_member(&daemon, "block", "10.0.0.1"));
    assert_logged(&daemon, &["refused", "administrator"]);

    daemon.reload("");
    eventually("the port is closed", || TcpStream::connect(SERVER).is_err());
}

#[tokio::test]
async fn a_client_does_only_what_its_role_allows() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let daemon = Daemon::start(&lab, &certificates::set_up(&lab));
    lab.write("list.txt", "10.0.0.2");
    let reading = ["status", "stats", "export", "rule list", "set list block"];
    let banning = ["block 10.0.0.1", "unblock 10.0.0.1", "set load block list.txt"];
    let administering = [
        "set add other 10.0.0.1",
        "set load other list.txt",
        "set del other 10.0.0.2",
        "set destroy block",
        "block 10.0.0.3 --confirm 1h",
        "confirm",
        "set load block list.txt --confirm 1h",
        "rollback",
        "attach eth1",
        "rule add all --action drop",
        "rule del all",
        "pool set workers --cpus 0",
        "pool del workers",
        "forward set out --devices eth1",
        "forward del out",
        "detach --all",
        "reload",
        "reset",
        "backup backup.db",
    ];
    let lines = [&reading[..], &banning, &administering];
    for (rank, name) in ["reader", "banner", "admin"].into_iter().enumerate() {
        let before = revision(&daemon);
        for line in lines[rank + 1..].concat() {
            ctl_as(&daemon, name, line).ends(1, &[name, "role"]);
        }
        assert_eq!(revision(&daemon), before);
        for line in lines[rank] {
            ctl_as(&daemon, name, line).ok();
        }
    }
    assert_logged(&daemon, &["add 10.0.0.1 to set block", r#"subject="banner""#]);

    // Neither a transaction nor a stream bypasses the role check.
    let mut banner = connect(&daemon, Some("banner")).await.unwrap();
    let add = |set: &str| AddEntriesRequest {
        set: set.into(),
        entries: vec!["10.0.0.9".into()],
        ..Default::default()
    };
    let steps = [Step::AddEntries(add("block")), Step::Reset(ResetRequest::default())];
    let changes = steps.map(|step| Change { change: Some(step) }).into();
    let refusal = banner.apply(ApplyRequest { changes, ..Default::default() }).await.unwrap_err();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    assert!(!is_member(&daemon, "block", "10.0.0.9"));
    let refusal = banner.stream_entries(tokio_stream::iter([add("block"), add("other")])).await;
    assert_eq!(refusal.unwrap_err().code(), Code::PermissionDenied);
    assert!(is_member(&daemon, "block", "10.0.0.9"));
}

#[test]
fn the_role_sets_lifts_only_what_it_has_added_and_forces_nothing() {
    let mut bed = Testbed::stopped(1, "");
    let second = "{ subject = 'other', role = 'sets', sets = ['block'] },\n]";
    let api = certificates::set_up(&bed.lab);
    issue(&bed.lab, "ca", "other", "/CN=other");
    bed.configure(&format!("[interfaces.eth0]{}{second}", api.trim_end_matches(']')));
    bed.daemon.resume();
    bed.lab.write("operators", "10.0.0.2\n");
    bed.lab.write("clients", "10.0.0.6\n");
    bed.ctl("block 10.0.0.1");
    bed.ctl("set load block operators");
    bed.ctl("block 10.0.0.3 --by waf");
    ctl_as(&bed, "other", "block 10.0.0.4").ok();
    for line in ["block 10.0.0.1 10.0.0.5", "block 10.0.0.3 10.0.0.7 --by waf"] {
        ctl_as(&bed, "banner", line).ok();
    }
    bed.daemon.reboot();

    ctl_as(&bed, "banner", "set load block clients").ok();
    for address in ["10.0.0.2", "10.0.0.4"] {
        let ran = ctl_as(&bed, "banner", &format!("unblock {address} -o json"));
        assert!(ran.ends(1, &["only what it has added"]).stdout.contains("PERMISSION_DENIED"));
    }
    ctl_as(&bed, "banner", "unblock 10.0.0.1 10.0.0.5 10.0.0.6").ends(1, &["10.0.0.1 is still"]);
    ctl_as(&bed, "banner", "unblock 10.0.0.1 --by operator").ends(0, &["still in set"]);
    ctl_as(&bed, "banner", "unblock 10.0.0.3 --by waf").ends(0, &["still in set"]);
    bed.drops_only(&["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"], &["10.0.0.5", "10.0.0.6"]);

    // The operator sees the name that the client gave, and lifts the ban by it.
    assert_eq!(bed.json("why 10.0.0.7")["holdings"][0]["holder"], "waf");
    bed.ctl("unblock 10.0.0.7 --by waf");
    bed.drops_only(&[], &["10.0.0.7"]);

    bed.lab.write("everyone", "0.0.0.0/0\n");
    for line in ["block 0.0.0.0/0", "set load block everyone"] {
        ctl_as(&bed, "banner", line).ends(1, &["wider than"]);
        ctl_as(&bed, "banner", &format!("{line} --force")).ends(1, &["role admin"]);
    }
    bed.drops_only(&[], &["192.0.2.1"]);
}

#[tokio::test]
async fn a_reload_rereads_the_certificates_and_shuts_out_open_connections() {
    let lab = Lab::enter();
    let api = certificates::set_up(&lab);
    let daemon = Daemon::start(&lab, &api);
    let reader = connect(&daemon, Some("reader")).await;
    let admin = connect(&daemon, Some("admin")).await;
    assert!(is_served(reader.clone()).await && is_served(admin.clone()).await);
    daemon.reload(&api.replace("\"reader\"", "\"someone else\""));
    assert!(!is_served(reader).await && is_served(admin.clone()).await);

    let key = fs::read(daemon.path("server.key")).unwrap();
    lab.write("server.key", &key[..key.len() / 2]);
    daemon.try_ctl("reload").ends(1, &["server.key"]);
    ctl_as(&daemon, "admin", "status").ok();

    // Replace the certificate files, and leave the config unchanged.
    certificates::set_up(&lab);
    ctl_as(&daemon, "admin", "status").ends(3, &[]);
    daemon.ctl("reload");
    ctl_as(&daemon, "admin", "status").ok();
    assert!(!is_served(admin).await);
}

#[test]
fn a_rollback_lets_a_locked_out_admin_back_in() {
    let lab = Lab::enter();
    let api = certificates::set_up(&lab);
    let daemon = Daemon::start(&lab, &api);
    daemon.configure("");
    ctl_as(&daemon, "admin", "reload --confirm 1h").ok();
    ctl_as(&daemon, "admin", "confirm").ends(3, &[]);
    daemon.ctl("rollback");
    eventually("the admin is back", || ctl_as(&daemon, "admin", "status").status == 0);
}
