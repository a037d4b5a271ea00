//! `xdpctl fleet status`

use xdpd_proto::v1::{FleetLink, FleetStatus, GetFleetRequest};

use crate::client::Address;
use crate::failure::Result;
use crate::output::{Output, plain_lines, row, table};

pub async fn status(daemon: &Address, output: Output) -> Result {
    let status = daemon.connect().await?.get_fleet(GetFleetRequest {}).await?.into_inner();
    Ok(output.show(&status, describe)?)
}

pub fn describe_link(link: &FleetLink) -> String {
    let state = match (link.connected, &link.endpoint) {
        (true, Some(endpoint)) => format!("connected to {endpoint}"),
        (true, None) => "changing to another member".into(),
        (false, _) => "not connected".into(),
    };
    format!("{} is {state}, and enforces revision {}", link.name, link.revision)
}

fn describe(status: &FleetStatus) -> String {
    let problems = status.problems.iter().map(|problem| format!("problem:  {problem}"));
    let own = plain_lines(status.link.iter().map(describe_link).chain(problems));
    if status.hosts.is_empty() {
        return own;
    }
    let rows = status.hosts.iter().map(|host| {
        let state = match (host.online, host.revision >= status.revision) {
            (false, _) => "offline",
            (true, false) => "behind",
            (true, true) => "current",
        };
        row![host.name, state, host.revision, host.version, host.problems.len()]
    });
    let hosts = table(&["HOST", "STATE", "REVISION", "VERSION", "PROBLEMS"], rows);
    let own_name = status.link.as_ref().map(|link| &link.name);
    let others = status.hosts.iter().filter(|host| Some(&host.name) != own_name);
    let theirs = others
        .flat_map(|host| host.problems.iter().map(|problem| format!("{}: {problem}", host.name)));
    let theirs = plain_lines(theirs);
    format!("{own}\n{hosts}{}{theirs}", if theirs.is_empty() { "" } else { "\n" })
}
