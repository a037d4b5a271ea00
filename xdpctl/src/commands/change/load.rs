//! `xdpctl set load`: parses lists locally, so errors have line numbers, and streams the entries.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use indicatif::{ProgressBar, ProgressStyle};
use tonic::Code;
use xdpd_lists::{MAX_LIST_BYTES, Options, Prefix};
use xdpd_proto::v1::{ChangeResult, Entry, LoadSetRequest};

use super::send::Sender;
use crate::cli::LoadArgs;
use crate::failure::{Failure, Result};
use crate::output::plain;

const ENTRIES_PER_MESSAGE: usize = 65_536;
/// Entries that expire are sent as text, so fewer fit.
const EXPIRING_PER_MESSAGE: usize = 16_384;

#[derive(Default)]
struct Lists {
    lasting: Vec<Prefix>,
    expiring: Vec<(Prefix, SystemTime)>,
    warnings: Vec<String>,
}

pub async fn run(sender: &Sender<'_>, arguments: LoadArgs) -> Result<ChangeResult> {
    let (start, client) = (Instant::now(), sender.address.connect_to_current().await?);
    let LoadArgs { set, files, origin, max_shrink, force, reading } = arguments;
    let options = Options::from(reading);
    options.check().map_err(Failure::Usage)?;
    let Options { skip_invalid, allow_empty, .. } = options;
    // Standard input may be a slow pipe. Read on another thread, to keep the gRPC connection alive.
    let reading = tokio::task::spawn_blocking(move || {
        let mut lists = Lists::default();
        files.iter().try_for_each(|path| read(path, &options, &mut lists)).map(|()| lists)
    });
    let lists = Arc::new(reading.await.map_err(|cause| Failure::Failed(cause.to_string()))??);

    let count = lists.lasting.len() + lists.expiring.len();
    let first = LoadSetRequest {
        set,
        allow_empty,
        skip_invalid,
        holder: origin.by.unwrap_or_default(),
        reason: origin.reason.unwrap_or_default(),
        max_shrink,
        force,
        expected_entries: Some(count as u64),
        confirm_seconds: sender.confirm_seconds,
        ..LoadSetRequest::default()
    };
    let sending = sender.send_on(client, first, async |client, request| {
        let spinner =
            ProgressBar::new_spinner().with_message(format!("installing {count} entries"));
        spinner.enable_steady_tick(Duration::from_millis(100));
        let age_ms = start.elapsed().as_millis().try_into().unwrap_or(u32::MAX);
        let stream = |first| {
            let first = std::iter::once(LoadSetRequest { age_ms, ..first });
            tokio_stream::iter(first.chain(messages(lists.clone())))
        };
        let answer = client.load_set(request.map(stream)).await;
        spinner.finish_and_clear();
        answer
    });
    let mut result = sending.await?;
    result.warnings.splice(..0, lists.warnings.iter().cloned());
    Ok(result)
}

fn messages(lists: Arc<Lists>) -> impl Iterator<Item = LoadSetRequest> {
    (0..).map_while(move |number| {
        let lasting = lists.lasting.chunks(ENTRIES_PER_MESSAGE).nth(number);
        let expiring = lists.expiring.chunks(EXPIRING_PER_MESSAGE).nth(number);
        let mut message =
            (lasting.is_some() || expiring.is_some()).then(LoadSetRequest::default)?;
        lasting.into_iter().flatten().for_each(|prefix| prefix.pack(&mut message.packed));
        message.expiring.extend(expiring.into_iter().flatten().map(|&(prefix, time)| Entry {
            prefix: prefix.to_string(),
            expires_at: Some(humantime::format_rfc3339_millis(time).to_string()),
            ..Entry::default()
        }));
        Some(message)
    })
}

/// Appends one list to `lists`. On a terminal, it shows a progress bar.
fn read(path: &Path, options: &Options, lists: &mut Lists) -> Result {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let failed = |cause: &dyn std::fmt::Display| {
        Failure::Refused(Code::InvalidArgument, format!("{name}: {cause}"))
    };
    let (input, size): (Box<dyn Read>, _) = if path == "-" {
        (Box::new(io::stdin()), 0)
    } else {
        let file = File::open(path).map_err(|cause| failed(&cause))?;
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        (Box::new(file), size)
    };
    if size > MAX_LIST_BYTES {
        return Err(failed(&"it is over the limit of 1 GiB for a list; split it"));
    }
    let template =
        if size > 0 { "{msg} {wide_bar} {bytes}/{total_bytes}" } else { "{msg} {bytes}" };
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(size).with_style(style).with_message(plain(&name));
    let summary = xdpd_lists::read(bar.wrap_read(input), options, &mut lists.lasting);
    bar.finish_and_clear();
    let summary = summary.map_err(|cause| failed(&cause))?;
    lists.expiring.extend(summary.expiring);
    lists.warnings.extend(summary.warnings.iter().map(|warning| format!("{name}: {warning}")));
    Ok(())
}
