//! Prints the result of a change.

use xdpd_proto::v1::ChangeResult;

use crate::failure::{Failure, Result};
use crate::output::{Output, complain, plain, plain_lines};

/// The kinds of change whose results are reported differently.
#[derive(Clone, Copy, PartialEq)]
pub enum ChangeKind {
    Plain,
    DryRun,
    Load,
    /// An `unblock`, which fails if another entry still covers one of its addresses.
    MustUncover,
}

pub fn report(result: &ChangeResult, kind: ChangeKind, output: Output) -> Result {
    output.show(result, |result| {
        let mut text = plain_lines(&result.differences);
        if kind == ChangeKind::Load {
            text += &format!("loaded {} entries; ", result.entries);
        }
        if result.added + result.removed > 0 {
            text += &format!("{} added, {} removed; ", result.added, result.removed);
        }
        text += &match (result.changed, kind) {
            (true, ChangeKind::DryRun) => "the config is valid; nothing was applied\n".into(),
            (true, _) => format!("changed, now at revision {}\n", result.revision),
            (false, _) => "unchanged\n".into(),
        };
        if let Some(deadline) = result.confirm_by.as_deref().map(plain) {
            text +=
                &format!("run `xdpctl confirm` by {deadline}, or the pending change is undone\n");
        }
        text
    })?;
    result.warnings.iter().for_each(|warning| complain("warning", warning));
    let has_failed = kind == ChangeKind::MustUncover && !result.still_covered.is_empty();
    let label = if has_failed { "xdpctl" } else { "warning" };
    result.still_covered.iter().for_each(|cause| complain(label, cause));
    if has_failed { Err(Failure::Answer(1)) } else { Ok(()) }
}
