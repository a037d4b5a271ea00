//! `xdpctl set load`: reads lists here, where their line numbers are known, and streams the result.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use xdpd_lists::{MAX_LIST_BYTES, Options, Prefix};
use xdpd_proto::v1::{ChangeResult, LoadSetRequest};

use crate::cli::LoadArgs;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::plain;

const ENTRIES_PER_MESSAGE: usize = 65_536;

pub async fn run(
    mut client: Client,
    arguments: LoadArgs,
    confirm_seconds: u32,
) -> Result<ChangeResult> {
    let LoadArgs { set, files, format, skip_invalid, allow_empty, json_field } = arguments;
    let options = Options { format, skip_invalid, allow_empty, json_field };
    // On a thread of its own, so that the connection stays alive through a slow download.
    let reading = tokio::task::spawn_blocking(move || {
        let (mut prefixes, mut warnings) = (Vec::new(), Vec::new());
        for path in &files {
            warnings.extend(read(path, &options, &mut prefixes)?);
        }
        Result::Ok((prefixes, warnings))
    });
    let (prefixes, warnings) =
        reading.await.map_err(|cause| Failure::Failed(cause.to_string()))??;

    let first = LoadSetRequest {
        set,
        allow_empty,
        skip_invalid,
        expected_entries: Some(prefixes.len() as u64),
        confirm_seconds,
        ..LoadSetRequest::default()
    };
    let spinner =
        ProgressBar::new_spinner().with_message(format!("installing {} entries", prefixes.len()));
    spinner.enable_steady_tick(Duration::from_millis(100));
    let mut prefixes = prefixes.into_iter().peekable();
    let rest = std::iter::from_fn(move || {
        prefixes.peek()?;
        let mut packed = Vec::new();
        prefixes.by_ref().take(ENTRIES_PER_MESSAGE).for_each(|prefix| prefix.pack(&mut packed));
        Some(LoadSetRequest { packed, ..LoadSetRequest::default() })
    });
    let answer = client.load_set(tokio_stream::iter(std::iter::once(first).chain(rest))).await;
    spinner.finish_and_clear();
    let mut result = answer?.into_inner();
    result.warnings.splice(..0, warnings);
    Ok(result)
}

/// Returns the warnings. The progress bar shows only on a terminal.
fn read(path: &Path, options: &Options, prefixes: &mut Vec<Prefix>) -> Result<Vec<String>> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let failed = |cause: &dyn std::fmt::Display| Failure::Failed(format!("{name}: {cause}"));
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
    let summary = xdpd_lists::read(bar.wrap_read(input), options, prefixes);
    bar.finish_and_clear();
    let warnings = summary.map_err(|cause| failed(&cause))?.warnings;
    Ok(warnings.iter().map(|warning| format!("{name}: {warning}")).collect())
}
