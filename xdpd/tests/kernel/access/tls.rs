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
use crate::probe::{is_member, revision};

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

    // Neither a transaction nor a stream is a way round.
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

    // New files under the same names, and not a letter changed in the config.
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
