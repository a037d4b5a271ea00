//! Reports this host's state to the fleet, and reads the reports of the other hosts.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use etcdrs::LeaseId;
use etcdrs::client::Put;
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use xdpd_policy::error::{Kind, Result, bail};
use xdpd_proto::v1::FleetHost;

use super::etcd::{Etcd, LONG_TIMEOUT, SHORT_TIMEOUT, within};
use super::link::{self, Link};
use super::records::{HostRecord, decode, encode};
use crate::engine::Handle;

/// How long a silent host counts as online.
const LEASE: Duration = Duration::from_secs(10);
/// The minimum time between reports, so that a stream of bans does not cause a report per ban.
const PAUSE: Duration = Duration::from_secs(1);

/// How often etcd is asked whether it is at its quota.
const ROOM_CHECK: Duration = Duration::from_secs(5);

/// Keeps this host's report and lease up to date. A failure here does not stop any ban.
pub async fn keep_up(etcd: &Etcd, engine: &Handle, link: &watch::Sender<Link>) -> Infallible {
    loop {
        let _ = link.subscribe().wait_for(|link| link.etcd.is_some()).await.map(drop);
        let Err(cause) = report(etcd, engine, link).await;
        match cause.kind {
            // The follower notices and reports an outage.
            Kind::Failed => {}
            Kind::Exhausted => link::note_whether_full(link, true),
            _ => link.send_modify(|link| link.unreported = Some(cause.message)),
        }
        sleep(PAUSE).await;
    }
}

async fn report(etcd: &Etcd, engine: &Handle, link: &watch::Sender<Link>) -> Result<Infallible> {
    let client = &etcd.client;
    let lease = within(LONG_TIMEOUT, client.grant_lease().ttl(LEASE)).await?.info().lease_id;
    let (mut keeper, mut changes, mut reported) = (client.lease_keeper(), link.subscribe(), None);
    let mut next_check = Instant::now();
    loop {
        let record = {
            let policy = engine.snapshot().policy.clone();
            let link =
                Link { unreported: None, is_full: false, ..changes.borrow_and_update().clone() };
            let xdpd = env!("CARGO_PKG_VERSION").into();
            Some(HostRecord { xdpd, revision: link.revision, problems: link.problems(&policy) })
        };
        if record != reported || Instant::now() >= next_check {
            let written = match record == reported {
                true => etcd.check_for_room().await,
                false => put_record(etcd, lease, &record).await,
            };
            // An etcd at its quota still renews the lease, so this host stays online.
            let is_full = written.as_ref().is_err_and(|cause| cause.kind == Kind::Exhausted);
            if !is_full {
                written?;
                link.send_if_modified(|link| link.unreported.take().is_some());
                reported = record;
            }
            link::note_whether_full(link, is_full);
            next_check = Instant::now() + ROOM_CHECK;
        }
        keeper.keep_alive(lease);
        let answer = within(SHORT_TIMEOUT, async { keeper.next().await.transpose() }).await?;
        if answer.is_none_or(|answer| answer.info().ttl.is_none()) {
            bail!(Failed, "the lease has run out");
        }
        sleep(PAUSE).await;
        let _ = timeout(PAUSE, changes.changed()).await;
    }
}

async fn put_record(etcd: &Etcd, lease: LeaseId, record: &Option<HostRecord>) -> Result<()> {
    let Etcd { client, keys, host, .. } = etcd;
    // Write both keys each time, since someone may have deleted all keys.
    let online = Put::new(keys.online(host)).value(encode(&())).lease(lease);
    let puts = [online.into(), Put::new(keys.host(host)).value(encode(record)).into()];
    within(LONG_TIMEOUT, client.transaction().and_then(puts).commit()).await.map(drop)
}

/// Returns the revision of the latest change, and every host that has ever reported.
pub async fn hosts(etcd: &Etcd) -> Result<(u64, Vec<FleetHost>)> {
    let name = |key: &[u8], start: &str| {
        String::from_utf8_lossy(&key[start.len().min(key.len())..]).into_owned()
    };
    let (mut online, start) = (HashSet::new(), etcd.keys.online(""));
    etcd.list(start.clone(), |record| online.extend([name(record.key(), &start)])).await?;
    let (mut hosts, start) = (Vec::new(), etcd.keys.host(""));
    let take = |record: etcdrs::Record| {
        let HostRecord { xdpd, revision, problems } =
            decode(record.value()).unwrap_or_else(|cause| HostRecord {
                problems: vec![format!("its report: {cause}")],
                ..HostRecord::default()
            });
        let name = name(record.key(), &start);
        let (online, revision) = (online.contains(&name), revision as u64);
        hosts.push(FleetHost { online, name, version: xdpd, revision, problems });
    };
    etcd.list(start.clone(), take).await?;
    Ok((etcd.cluster().await?.map_or(0, |cluster| cluster.1 as u64), hosts))
}
