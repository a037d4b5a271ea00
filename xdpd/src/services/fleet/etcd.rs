//! A connection to one member of the etcd cluster, and the operations that xdpd needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use etcdrs::client::{
    Get, Put, TransactionCheck, TransactionCheckOp, TransactionOp, TransactionOpResponse,
};
use etcdrs::{AuthErrorKind, Client, LeaseId, OperationError, Record};
use futures_util::StreamExt;
use tokio::sync::Mutex;
use tokio::task::{block_in_place, coop};
use tokio_rustls::rustls::RootCertStore;
use tonic::Code;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};
use xdpd_lists::Prefix;
use xdpd_policy::error::{Error, Kind, Result, error, one_line, with_sources};
use xdpd_policy::{Fleet, Name, Time, Url, outlasts};

use super::records::{Cluster, EntryRecord, Key, Keys, decode, encode};
use crate::transport::secrets;

/// Long enough for a leader election, which takes up to two seconds.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
pub const LONG_TIMEOUT: Duration = Duration::from_secs(15);
/// etcd allows 128 operations per transaction, and one is needed to bump the cluster's record.
pub const KEYS_PER_TRANSACTION: usize = 127;
const KEYS_PER_PAGE: usize = 20_000;
/// Hosts expire an entry by their own clocks. A lease deletes its record this many seconds later.
const LEASE_SLACK: i64 = 60;
/// A record that lasts longer than about thirty years gets no lease.
const MAX_LEASE: i64 = 1 << 30;

/// The message for a cluster at its quota, with the commands that fix it.
pub const FULL: &str = "the cluster's database is at its quota, so nothing can be added to the \
    fleet, though bans and rules can be lifted; run `etcdctl compact REVISION`, `etcdctl defrag \
    --cluster` and `etcdctl alarm disarm`, and give etcd --auto-compaction-retention=1h";

#[derive(Clone)]
pub struct Etcd {
    pub client: Client,
    pub keys: Keys,
    /// This host's name.
    pub host: String,
    pub endpoint: String,
    /// Leases by the Unix time at which they may end. Records that expire close together share one.
    leases: Arc<Mutex<BTreeMap<i64, LeaseId>>>,
}

/// How many records a write changed, and the etcd revision at which they have the wanted values.
#[derive(Clone, Copy, Default)]
pub struct Written {
    pub count: u64,
    pub revision: i64,
    /// The revision of a deletion that could not bump the cluster's record, or zero.
    pub deleted_at: i64,
}

impl Written {
    pub fn add(&mut self, other: Self) {
        self.count += other.count;
        self.revision = self.revision.max(other.revision);
        self.deleted_at = self.deleted_at.max(other.deleted_at);
    }
}

/// Maps a key's index and current value to its new value and expiry, or to `None` to keep it.
pub type Update<'a> =
    &'a (dyn Fn(usize, Option<&[u8]>) -> Result<Option<(Vec<u8>, Option<Time>)>> + Sync);

pub fn host_name(settings: &Fleet) -> String {
    let own = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    settings.name.as_ref().map_or_else(own, ToString::to_string)
}

/// Converts an etcd error. Its kind is `Failed` if a retry, or another member, may succeed.
pub fn failure(cause: impl OperationError + 'static) -> Error {
    let status = cause.grpc_status();
    let says = |words: &str| status.is_some_and(|status| status.message().contains(words));
    let kind = match status.map(|status| status.code()) {
        // Users or roles have changed, or authentication was just turned on: log in again.
        _ if says("revision of auth store is old") || says("user name is empty") => Kind::Failed,
        Some(Code::PermissionDenied | Code::InvalidArgument) => Kind::Refused,
        Some(Code::ResourceExhausted) if says("space") => return error!(Exhausted, "{FULL}"),
        _ => Kind::Failed,
    };
    let causes =
        std::iter::successors(Some(&cause as &dyn std::error::Error), |error| error.source());
    let root = causes.skip(2).last();
    let said = status.map(|status| status.message().to_owned());
    Error::new(kind, one_line(&root.map(ToString::to_string).or(said).unwrap_or(cause.to_string())))
}

pub async fn within<T, E: OperationError + 'static>(
    limit: Duration,
    call: impl IntoFuture<Output = Result<T, E>>,
) -> Result<T> {
    let late = |_| error!(Failed, "no answer came within {} s", limit.as_secs());
    tokio::time::timeout(limit, call.into_future()).await.map_err(late)?.map_err(failure)
}

impl Etcd {
    /// Connects and logs in. The certificates and the password are read again each time.
    pub async fn connect(settings: &Fleet, url: &Url) -> Result<Self> {
        let invalid = |cause: &dyn std::error::Error| error!(Invalid, "{}", with_sources(cause));
        let mut endpoint = Endpoint::from(url.0.clone()).connect_timeout(SHORT_TIMEOUT);
        if url.is_https() {
            endpoint = endpoint.tls_config(block_in_place(|| tls(settings, url))?).map_err(|cause| {
                let advice = "each has to be PEM, and a certificate X.509 version 3, which takes an extension";
                error!(Invalid, "cannot use ca, cert or key ({}); {advice}", with_sources(&cause))
            })?;
        }
        let builder = || Client::builder().add_endpoint(endpoint.clone()).retry_never();
        let mut token = None;
        // Log in explicitly. The client itself does so only when it is refused as anonymous, which
        // never happens with a certificate.
        if let Some((user, path)) = settings.user.as_ref().zip(settings.password_file.as_ref()) {
            let password = block_in_place(|| secret("password_file", path))?;
            let client =
                builder().credentials(user, password).build().map_err(|cause| invalid(&cause))?;
            let log_in = async {
                match client.authenticate().await {
                    Err(cause) if cause.kind() == AuthErrorKind::NotEnabled => Ok(None),
                    answer => answer.map(Some),
                }
            };
            token = within(SHORT_TIMEOUT, log_in).await?;
        }
        let client =
            token.map_or_else(|| Ok(builder()), |login| builder().auth_token(login.token()));
        Ok(Self {
            client: client.and_then(|builder| builder.build()).map_err(|cause| invalid(&cause))?,
            keys: Keys(settings.prefix().into()),
            host: host_name(settings),
            endpoint: url.origin(),
            leases: Arc::default(),
        })
    }

    /// Returns the cluster's record and the latest change's revision. Fails if there is no leader.
    pub async fn cluster(&self) -> Result<Option<(Cluster, i64)>> {
        let record =
            within(SHORT_TIMEOUT, self.client.get(self.keys.cluster())).await?.into_record();
        let read = |record: Record| {
            Ok((read_cluster(record.value())?, record.metadata().modified_revision.get()))
        };
        record.map(read).transpose()
    }

    /// Updates the cluster's record. `change` returns the new record, or `None` to keep it.
    pub async fn change_cluster(
        &self,
        change: impl Fn(Option<Cluster>) -> Option<Cluster> + Sync,
    ) -> Result<Written> {
        let update = |_, old: Option<&[u8]>| {
            Ok(change(old.map(read_cluster).transpose()?).map(|new| (encode(&new), None)))
        };
        self.upsert(&[self.keys.cluster()], &update).await
    }

    /// Passes `take` every record under a prefix, all at one revision, and returns that revision.
    pub async fn list(&self, prefix: String, mut take: impl FnMut(Record)) -> Result<i64> {
        let view =
            within(LONG_TIMEOUT, self.client.list_prefix(prefix).limit(KEYS_PER_PAGE)).await?;
        let (revision, mut records) = (view.revision().get(), view.into_stream());
        while let Some(record) =
            within(LONG_TIMEOUT, async { records.next().await.transpose() }).await?
        {
            take(record);
            // Yield now and then: a page has thousands of records, and other tasks must not wait.
            coop::consume_budget().await;
        }
        Ok(revision)
    }

    /// Returns the latest expiry that each prefix of a set has in any record.
    pub async fn expiries_in(&self, set: &Name) -> Result<HashMap<Prefix, Option<Time>>> {
        let mut prefixes = HashMap::new();
        let take = |record: Record| {
            if let Some(Key::Entry(_, prefix, _)) = self.keys.parse(record.key())
                && let Ok(EntryRecord { expires_at, .. }) = decode(record.value())
                && prefixes.get(&prefix).is_none_or(|&other| outlasts(expires_at, other))
            {
                prefixes.insert(prefix, expires_at);
            }
        };
        self.list(format!("{}entries/{set}/", self.keys.policy()), take).await?;
        Ok(prefixes)
    }

    /// Updates keys in one transaction, and retries if someone else has changed one meanwhile.
    pub async fn upsert(&self, keys: &[String], update: Update<'_>) -> Result<Written> {
        // Most keys are new, so assume that. If one exists, the transaction returns its value.
        let mut present: Vec<Option<Record>> = keys.iter().map(|_| None).collect();
        loop {
            let (mut checks, mut puts) = (Vec::new(), Vec::<TransactionOp>::new());
            for (position, (key, old)) in keys.iter().zip(&present).enumerate() {
                checks.push(match old.as_ref().map(|record| record.metadata().modified_revision) {
                    Some(seen) => {
                        TransactionCheck::modified_revision(key, TransactionCheckOp::Equal, seen)
                    }
                    None => TransactionCheck::not_present(key),
                });
                let old = old.as_ref().map(|record| &record.value()[..]);
                if let Some((value, expiry)) = update(position, old)? {
                    let put = Put::new(key).value(value);
                    puts.push(self.lease(expiry).await?.into_iter().fold(put, Put::lease).into());
                }
            }
            let count = puts.len() as u64;
            puts.extend((count > 0 && keys != [self.keys.cluster()]).then(|| self.touch()));
            let gets = keys.iter().map(|key| Get::new(key).into());
            let transaction = self.client.transaction().when(checks).and_then(puts).or_else(gets);
            let done = within(LONG_TIMEOUT, transaction.commit()).await?;
            if done.succeeded() {
                let seen =
                    present.iter().flatten().map(|old| old.metadata().modified_revision.get());
                let revision =
                    if count > 0 { done.revision().get() } else { seen.max().unwrap_or(0) };
                return Ok(Written { count, revision, deleted_at: 0 });
            }
            let found = |response| {
                if let TransactionOpResponse::Get(record) = response { record } else { None }
            };
            present = done.take_responses().into_iter().map(found).collect();
        }
    }

    /// Deletes `keys`, or with `are_prefixes` every key under them. Counts the `keys` that matched.
    pub async fn delete(&self, keys: &[String], are_prefixes: bool) -> Result<Written> {
        let deletions = keys.iter().map(|key| match are_prefixes {
            true => self.client.delete_prefix(key).into(),
            false => self.client.delete(key).into(),
        });
        let transaction = self.client.transaction().and_then(deletions.chain([self.touch()]));
        let done = match within(LONG_TIMEOUT, transaction.commit()).await {
            Err(cause) if cause.kind == Kind::Exhausted => {
                return self.delete_one_by_one(keys, are_prefixes).await;
            }
            done => done?,
        };
        use TransactionOpResponse::{Delete, DeleteRange};
        let was_there = |response: &&_| matches!(response, Delete(true) | DeleteRange(1..));
        let count = done.responses().iter().filter(was_there).count() as u64;
        Ok(Written { count, revision: done.revision().get(), deleted_at: 0 })
    }

    /// For etcd at its quota. It allows plain deletes, but no puts, and some versions refuse every
    /// transaction.
    async fn delete_one_by_one(&self, keys: &[String], are_prefixes: bool) -> Result<Written> {
        let mut all = Written::default();
        for key in keys {
            let (count, revision) = if are_prefixes {
                let done = within(LONG_TIMEOUT, self.client.delete_prefix(key)).await?;
                (done.deleted().min(1) as u64, done.header().revision())
            } else {
                let done = within(LONG_TIMEOUT, self.client.delete(key)).await?;
                (u64::from(done.deleted()), done.header().revision())
            };
            if count > 0 {
                all.add(Written { count, revision: 0, deleted_at: revision.get() });
            }
        }
        Ok(all)
    }

    /// Fails if etcd is at its quota. The put never runs: no key is both present and absent.
    pub async fn check_for_room(&self) -> Result<()> {
        let key = self.keys.online(&self.host);
        let never = [TransactionCheck::present(&key), TransactionCheck::not_present(&key)];
        let transaction =
            self.client.transaction().when(never).and_then_do(Put::new(&key).value(""));
        within(LONG_TIMEOUT, transaction.commit()).await.map(drop)
    }

    /// Bumps the cluster record's revision. It goes last, so a watcher sees the whole change first.
    fn touch(&self) -> TransactionOp {
        Put::new(self.keys.cluster()).ignore_value().into()
    }

    async fn lease(&self, expiry: Option<Time>) -> Result<Option<LeaseId>> {
        let now = Time::now().millis() / 1000;
        let left =
            expiry.map(|time| (time.millis() / 1000 - now).max(0)).filter(|&left| left < MAX_LEASE);
        let Some(left) = left else { return Ok(None) };
        let step = (left as u64 / 8).next_power_of_two().max(64);
        let end = ((now + left) as u64).next_multiple_of(step) as i64;
        let mut leases = self.leases.lock().await;
        leases.retain(|&end, _| end >= now);
        if let Some(&lease) = leases.get(&end) {
            return Ok(Some(lease));
        }
        let ttl = Duration::from_secs((end - now + LEASE_SLACK) as u64);
        let lease = within(LONG_TIMEOUT, self.client.grant_lease().ttl(ttl)).await?.info().lease_id;
        leases.insert(end, lease);
        Ok(Some(lease))
    }
}

pub fn read_cluster(value: &[u8]) -> Result<Cluster> {
    decode(value).map_err(|cause| error!(Refused, "the record policy/cluster: {cause}"))
}

fn secret(key: &str, path: &std::path::Path) -> Result<String> {
    secrets::text(key, path).map_err(|cause| error!(Invalid, "{cause}"))
}

fn tls(settings: &Fleet, url: &Url) -> Result<ClientTlsConfig> {
    let mut tls = ClientTlsConfig::new().domain_name(url.host().trim_matches(['[', ']']));
    if let Some((cert, key)) = settings.cert.as_ref().zip(settings.key.as_ref()) {
        tls = tls.identity(Identity::from_pem(secret("cert", cert)?, secret("key", key)?));
    }
    let Some(ca) = &settings.ca else {
        let mut system = RootCertStore::empty();
        system.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(tls.trust_anchors(system.roots));
    };
    Ok(tls.ca_certificate(Certificate::from_pem(secret("ca", ca)?)))
}
