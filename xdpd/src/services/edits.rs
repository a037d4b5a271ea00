//! Hands the engine a source's edits, in slices that let other bans come between.

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::{Hold, Holder, Name};

use crate::engine::{Change, Request};

const SLICE: usize = 2048;

/// The state that a prefix is to have.
pub type Edit = (Prefix, Option<Hold>);

/// What is added comes first, so that an entry which takes another's place leaves no gap.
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
