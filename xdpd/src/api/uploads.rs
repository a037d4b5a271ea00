//! The two calls that take a stream of entries.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::block_in_place;
use tonic::{Request, Status, Streaming};
use xdpd_policy::error::Result;
use xdpd_policy::{Name, Oversight, Set, Share};
use xdpd_proto::MAX_BATCH;
use xdpd_proto::v1::{AddEntriesRequest, ChangeResult, LoadSetRequest, change::Change as Step};

use super::caller::Caller;
use super::list_upload::ListUpload;
use super::requests::{self, parse};
use super::status::OrStatus;
use super::streams::{self, Permits};
use crate::daemon::Daemon;
use crate::engine::{self, Change};
use crate::threads;

/// A range of IPv6 addresses can split into up to this many prefixes.
const MAX_PER_RANGE: usize = 256;

pub async fn add_streamed(
    daemon: &Daemon,
    request: Request<Streaming<AddEntriesRequest>>,
) -> Result<ChangeResult, Status> {
    let (metadata, extensions, mut stream) = request.into_parts();
    let origin = Request::from_parts(metadata, extensions, ());
    let mut total = ChangeResult::default();
    let mut next = streams::next(&mut stream).await?;
    while let Some(mut batch) = next.take() {
        // Merge the messages that have already arrived, so that they share one write to disk.
        let mut ahead = stream.message().now_or_never();
        let mut size = weight(&batch);
        while let Some(Ok(Some(more))) = &mut ahead {
            size += weight(more);
            let key = |add: &AddEntriesRequest| {
                let texts = [&add.set, &add.holder, &add.reason].map(String::clone);
                (texts, add.ttl_seconds, add.confirm_seconds, add.fleet, add.force)
            };
            if key(more) != key(&batch) || size > MAX_BATCH {
                break;
            }
            batch.entries.append(&mut more.entries);
            ahead = tokio::task::unconstrained(stream.message()).now_or_never();
        }
        if batch.confirm_seconds > 0 {
            return Err(Status::invalid_argument("a stream cannot wait for confirmation"));
        }
        let caller = Caller::of(&origin, daemon)?;
        let (mut request, is_for_fleet) = (caller.request(), batch.fleet);
        requests::add_step(&mut request, &caller, Step::AddEntries(batch)).or_status()?;
        let done = caller.submit(daemon, request, is_for_fleet).await?;
        total.changed |= done.changed;
        total.entries += done.entries;
        total.warnings.extend(done.warnings);
        total.warnings.truncate(engine::MAX_WARNINGS);
        next = match ahead {
            Some(message) => message?,
            None => streams::next(&mut stream).await?,
        };
    }
    total.revision = daemon.engine.snapshot().state.revision;
    Ok(total)
}

pub async fn load_streamed(
    daemon: &Daemon,
    permits: &Permits,
    caller: Caller,
    mut stream: Streaming<LoadSetRequest>,
) -> Result<ChangeResult, Status> {
    let first = streams::next(&mut stream).await?;
    let mut first = first.ok_or_else(|| Status::invalid_argument("the stream named no set"))?;
    let name: Name = parse("set", &first.set).or_status()?;
    caller.must_own_set(&name)?;
    if first.confirm_seconds > 0 {
        caller.must_be_admin()?;
    }
    let holder = caller.own(requests::holder(&first.holder).or_status()?).for_load();
    let is_checked = caller.is_width_checked(&name, first.force).or_status()?;
    let oversight = if is_checked { Oversight::List } else { Oversight::Trusted };
    let reason = requests::given("reason", &first.reason).or_status()?;
    let max_shrink = first.max_shrink.map(Share::try_from).transpose();
    let max_shrink =
        max_shrink.map_err(|cause| Status::invalid_argument(format!("max_shrink: {cause}")))?;
    let load = daemon.engine.begin_load(Duration::from_millis(first.age_ms.into()));
    let permit = permits.wait().await?;

    let mut upload = ListUpload::new(first.skip_invalid);
    block_in_place(|| upload.add(&first)).or_status()?;
    (first.entries, first.packed, first.expiring) = Default::default();
    while let Some(message) = streams::next(&mut stream).await? {
        block_in_place(|| upload.add(&message)).or_status()?;
    }
    let engine = daemon.engine.clone();
    let request = engine::Request { confirm_seconds: first.confirm_seconds, ..caller.request() };
    let loaded = threads::blocking(move || {
        let (_permit, load) = (permit, load);
        engine.transact_in_bulk(request, |request, layers| {
            let widths = layers.sets.get(&name).map(Set::widths).unwrap_or_default();
            let checked = upload.enforce_width(widths, oversight);
            checked.map_err(|cause| cause.prefixed(format!("set {name}")))?;
            let mut entries = upload.finish(&first, &mut request.warnings)?;
            entries.list_reason = reason;
            let since = load.since;
            request.changes.push(Change::LoadSet { set: name, holder, entries, since, max_shrink });
            Ok(())
        })
    });
    loaded.await.map(Into::into).or_status()
}

/// Returns the maximum number of prefixes that a message can expand to.
fn weight(message: &AddEntriesRequest) -> usize {
    let is_range = |entry: &str| !entry.is_ascii() || entry.contains('-');
    message.entries.iter().map(|entry| if is_range(entry) { MAX_PER_RANGE } else { 1 }).sum()
}
