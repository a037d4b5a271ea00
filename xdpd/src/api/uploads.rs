//! The two calls that take a stream of entries.

use std::sync::Arc;

use futures_util::FutureExt;
use tonic::{Request, Status, Streaming};
use xdpd_lists::{Block, MAX_ENTRIES, Prefix};
use xdpd_proto::MAX_BATCH;
use xdpd_proto::v1::{AddEntriesRequest, ChangeResult, LoadSetRequest, change::Change as Step};

use super::caller::Caller;
use super::requests::{self, parse};
use super::service::Service;
use super::streams;
use crate::engine::{self, Change};
use crate::error::{Result, bail, error};
use crate::policy::{List, Name};

/// A range of IPv6 addresses can take this many prefixes.
const MOST_PER_RANGE: usize = 256;

impl Service {
    pub async fn add_streamed(
        &self,
        request: Request<Streaming<AddEntriesRequest>>,
    ) -> Result<ChangeResult, Status> {
        let (metadata, extensions, mut stream) = request.into_parts();
        let origin = Request::from_parts(metadata, extensions, ());
        let mut total = ChangeResult::default();
        let mut next = streams::next(&mut stream).await?;
        while let Some(mut batch) = next.take() {
            // Whatever has arrived meanwhile shares one write to the disk.
            let mut ahead = stream.message().now_or_never();
            let mut size = weight(&batch);
            while let Some(Ok(Some(more))) = &mut ahead {
                size += weight(more);
                let key =
                    |it: &AddEntriesRequest| (it.set.clone(), it.ttl_seconds, it.confirm_seconds);
                if key(more) != key(&batch) || size > MAX_BATCH {
                    break;
                }
                batch.entries.append(&mut more.entries);
                ahead = tokio::task::unconstrained(stream.message()).now_or_never();
            }
            if batch.confirm_seconds > 0 {
                return Err(Status::invalid_argument("a stream cannot wait for confirmation"));
            }
            let mut request = engine::Request::default();
            requests::add_step(&mut request, Step::AddEntries(batch))?;
            let done = self.submit(&Caller::of(&origin, &self.daemon.remote)?, request).await?;
            total.changed |= done.changed;
            total.entries += done.entries;
            total.warnings.extend(done.warnings);
            total.warnings.truncate(50);
            next = match ahead {
                Some(message) => message?,
                None => streams::next(&mut stream).await?,
            };
        }
        total.revision = self.daemon.engine.snapshot().state.revision;
        Ok(total)
    }

    pub async fn load_streamed(
        &self,
        caller: Caller,
        mut stream: Streaming<LoadSetRequest>,
    ) -> Result<ChangeResult, Status> {
        let first = streams::next(&mut stream).await?;
        let mut first = first.ok_or_else(|| Status::invalid_argument("the stream named no set"))?;
        let name: Name = parse("set", &first.set)?;
        caller.must_own_set(&name)?;
        if first.confirm_seconds > 0 {
            caller.must_be_admin()?;
        }
        let since = self.daemon.engine.snapshot().state.layers.sets.get(&name).cloned();
        let seat = self.uploads.wait().await?;

        let mut upload = Upload { skip_invalid: first.skip_invalid, ..Upload::default() };
        upload.add(&first)?;
        (first.entries, first.packed) = Default::default();
        while let Some(message) = streams::next(&mut stream).await? {
            upload.add(&message)?;
        }
        let engine = self.daemon.engine.clone();
        let request = engine::Request {
            caller: caller.name,
            confirm_seconds: first.confirm_seconds,
            ..Default::default()
        };
        let loaded = tokio::task::spawn_blocking(move || {
            let _seat = seat;
            engine.transact_in_bulk(request, |request, layers| {
                if let Some(config) = layers.sets.get(&name).and_then(|set| set.config.as_ref()) {
                    let too_wide = config.enforce_width(&mut upload.prefixes, upload.skip_invalid);
                    upload.skipped += too_wide.map_err(|it| it.prefixed(format!("set {name}")))?;
                }
                let list = Arc::new(upload.finish(&first, &mut request.warnings)?);
                let since = since.map(|set| set.runtime).unwrap_or_default();
                request.changes.push(Change::LoadSet { set: name, list, since });
                Ok(())
            })
        });
        Ok(loaded.await.map_err(|cause| Status::internal(cause.to_string()))??)
    }
}

/// The most prefixes that a message can come to.
fn weight(message: &AddEntriesRequest) -> usize {
    let is_range = |entry: &str| !entry.is_ascii() || entry.contains('-');
    message.entries.iter().map(|entry| if is_range(entry) { MOST_PER_RANGE } else { 1 }).sum()
}

#[derive(Default)]
struct Upload {
    prefixes: Vec<Prefix>,
    skip_invalid: bool,
    received: u64,
    skipped: usize,
    cleared: usize,
}

impl Upload {
    fn add(&mut self, message: &LoadSetRequest) -> Result<()> {
        for text in &message.entries {
            self.received += 1;
            match parse::<Block>(&format!("entry {}", self.received), text) {
                Ok(block) => {
                    self.cleared += usize::from(block.cleared_host_bits());
                    block.prefixes().try_for_each(|prefix| self.push(prefix))?;
                }
                Err(_) if self.skip_invalid => self.skipped += 1,
                Err(cause) => return Err(cause),
            }
        }
        let mut packed = &message.packed[..];
        while !packed.is_empty() {
            self.received += 1;
            let prefix = Prefix::unpack(&mut packed);
            self.push(
                prefix
                    .ok_or_else(|| error!(Invalid, "packed entry {} is not one", self.received))?,
            )?;
        }
        Ok(())
    }

    fn push(&mut self, prefix: Prefix) -> Result<()> {
        if self.prefixes.len() == MAX_ENTRIES {
            bail!(Exhausted, "the list has more than {MAX_ENTRIES} entries, which is the limit");
        }
        self.prefixes.push(prefix);
        Ok(())
    }

    fn finish(self, options: &LoadSetRequest, warnings: &mut Vec<String>) -> Result<List> {
        if let Some(expected) = options.expected_entries.filter(|&it| it != self.received) {
            bail!(
                Invalid,
                "{} of {expected} entries arrived, so the set stays as it was",
                self.received
            );
        }
        if self.prefixes.is_empty() && !options.allow_empty {
            bail!(
                Invalid,
                "the list has no entries; use --allow-empty (allow_empty) to empty the set"
            );
        }
        if self.skipped > 0 {
            warnings.push(format!("skipped {} entries that are invalid or too wide", self.skipped));
        }
        if self.cleared > 0 {
            warnings.push(format!("host bits were cleared in {} entries", self.cleared));
        }
        Ok(List::new(self.prefixes))
    }
}
