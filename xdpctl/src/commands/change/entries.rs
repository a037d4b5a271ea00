//! `block`, `unblock`, `set add` and `set del`

use tonic::Code;
use xdpd_lists::Options;
use xdpd_proto::MAX_BATCH;
use xdpd_proto::v1::change::Change as Step;
use xdpd_proto::v1::{AddEntriesRequest, ApplyRequest, Change, ChangeResult, RemoveEntriesRequest};

use super::send::Sender;
use crate::cli::{NewEntries, OldEntries};
use crate::failure::{Failure, Result};
use crate::output::complain;

/// All entries go in one message of at most 4 MiB, so that they are applied atomically.
const MAX_BYTES: usize = 4_000_000;

pub async fn add(mut sender: Sender<'_>, set: String, new: NewEntries) -> Result<ChangeResult> {
    let NewEntries { entries, ttl, origin, scope, force } = new;
    sender.scope = scope;
    let entries = with_input(entries)?;
    let request = |entries, confirm_seconds| AddEntriesRequest {
        set: set.clone(),
        entries,
        ttl_seconds: ttl.seconds,
        holder: origin.by.clone().unwrap_or_default(),
        reason: origin.reason.clone().unwrap_or_default(),
        force,
        fleet: scope.fleet,
        confirm_seconds,
    };
    if !(1..=MAX_BATCH).contains(&entries.len()) {
        return in_steps(&sender, &entries, |batch| Step::AddEntries(request(batch, 0))).await;
    }
    let request = request(entries, sender.confirm_seconds);
    sender.send(request, async |client, message| client.add_entries(message).await).await
}

pub async fn remove(mut sender: Sender<'_>, set: String, old: OldEntries) -> Result<ChangeResult> {
    let OldEntries { entries, by, scope } = old;
    sender.scope = scope;
    let entries = with_input(entries)?;
    let request = |entries, confirm_seconds| RemoveEntriesRequest {
        set: set.clone(),
        entries,
        holder: by.clone().unwrap_or_default(),
        fleet: scope.fleet,
        confirm_seconds,
    };
    if !(1..=MAX_BATCH).contains(&entries.len()) {
        return in_steps(&sender, &entries, |batch| Step::RemoveEntries(request(batch, 0))).await;
    }
    let request = request(entries, sender.confirm_seconds);
    sender.send(request, async |client, message| client.remove_entries(message).await).await
}

async fn in_steps(
    sender: &Sender<'_>,
    entries: &[String],
    step: impl Fn(Vec<String>) -> Step,
) -> Result<ChangeResult> {
    // Empty input from a pipe is not an error.
    if entries.is_empty() {
        return sender.address.connect().await.map(|_| ChangeResult::default());
    }
    let changes =
        entries.chunks(MAX_BATCH).map(|batch| Change { change: Some(step(batch.to_vec())) });
    let (changes, confirm_seconds) = (changes.collect(), sender.confirm_seconds);
    let request = ApplyRequest { changes, expected_revision: None, confirm_seconds };
    sender.send(request, async |client, message| client.apply(message).await).await
}

/// Replaces the entry `-` with the list on standard input.
fn with_input(mut entries: Vec<String>) -> Result<Vec<String>> {
    if entries.extract_if(.., |entry| entry == "-").count() == 0 {
        return Ok(entries);
    }
    let (options, mut prefixes) = (Options { allow_empty: true, ..Options::default() }, Vec::new());
    let summary = xdpd_lists::read(std::io::stdin(), &options, &mut prefixes).map_err(|cause| {
        let names_option = cause.cause.contains(" --");
        let aside = if names_option { ". Such options are for `xdpctl set load`" } else { "" };
        Failure::Refused(Code::InvalidArgument, format!("standard input: {cause}{aside}"))
    })?;
    let warn = |warning: &str| complain("warning", &format!("standard input: {warning}"));
    summary.warnings.iter().for_each(|warning| warn(warning));
    if !summary.expiring.is_empty() {
        warn("ignored the expiries; only `xdpctl set load` keeps them");
    }
    let mut bytes = 0;
    for prefix in prefixes.iter().chain(summary.expiring.iter().map(|entry| &entry.0)) {
        let text = prefix.to_string();
        bytes += text.len() + 2;
        if bytes > MAX_BYTES {
            let cause =
                "standard input is over the limit of 4 MB; use `xdpctl set load`, or split it";
            return Err(Failure::Refused(Code::ResourceExhausted, cause.into()));
        }
        entries.push(text);
    }
    Ok(entries)
}
