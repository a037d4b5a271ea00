//! Splits the edits of CrowdSec or the fleet into small requests, so other bans can run between.

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::{Hold, Holder, Name};

use crate::engine::{Change, Request};

const SLICE: usize = 2048;

/// A prefix, with the expiry and reason that it should have, or `None` to remove it.
pub type Edit = (Prefix, Option<Hold>);

/// Builds the requests. Additions come first, so that replacing an entry leaves no gap.
pub fn requests(set: &Name, holder: &Holder, edits: Vec<Edit>) -> Vec<Request> {
    let (added, removed): (Vec<_>, Vec<_>) =
        edits.into_iter().partition(|(_, hold)| hold.is_some());
    let slices = added.chunks(SLICE).chain(removed.chunks(SLICE));
    let follow = |edits: &[Edit]| Change::Follow {
        set: set.clone(),
        holder: holder.clone(),
        edits: edits.to_vec(),
    };
    slices.map(follow).map(Request::automatic).collect_vec()
}
