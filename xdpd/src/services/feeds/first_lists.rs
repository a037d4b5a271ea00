//! Fetches the allow lists that must be there before a config can go in force.
//!
//! A rule that drops `!@home` would drop everyone while `home` is still empty.

use xdpd_policy::error::{Error, Result, error, one_line};
use xdpd_policy::{Layers, Seconds, Time};

use super::feed::Fetched;
use super::progress::{Failure, Progress};
use super::source::{Source, sources};
use crate::engine::Change;
use crate::store::Store;

/// Returns the feeds that must be fetched before `config` can replace `running`.
pub fn missing(running: &Layers, config: &Layers) -> Vec<Source> {
    let sets = running.to_fetch_before(config);
    let has_list = |feed: &Source| {
        running.sets.get(&feed.set).is_some_and(|set| set.runtime.contains_key(&feed.holder))
    };
    let feeds = sources(config).into_iter().filter(|source| source.holder.is_a_feed());
    feeds.filter(|feed| sets.contains(&feed.set) && !has_list(feed)).collect()
}

/// Fetches a feed's first list, and records the outcome in `progress`. Blocks.
pub fn fetch(source: &Source, progress: &mut Progress) -> Result<Fetched> {
    progress.begin(source.settings, Time::now());
    let no_list = || Failure::refusal("the server sent no list");
    match source.fetch(None, &None).and_then(|fetched| fetched.ok_or_else(no_list)) {
        Ok(mut fetched) => {
            progress.succeed(Time::now());
            progress.copy = Some(fetched.copy.clone());
            for warning in &mut fetched.warnings {
                *warning = format!("{}: {warning}", source.title());
            }
            Ok(fetched)
        }
        Err(failure) => {
            progress.fail(&failure, Time::now());
            Err(refusal(source, &failure.cause))
        }
    }
}

fn refusal(source: &Source, cause: &str) -> Error {
    let advice = match cause.contains("timeout") {
        true => {
            ". If the running policy drops the server's answers, first add a rule for replies in \
             a reload of its own"
        }
        false => "",
    };
    error!(
        Refused,
        "{} has failed: {}. Without its list, those whom the set should spare would be \
         dropped{advice}",
        source.title(),
        one_line(cause)
    )
}

/// Fetches the lists at a start with no stored policy, and fails if any download fails. Blocks.
pub fn fetch_for_first_start(layers: &mut Layers, store: &mut Store) -> Result<()> {
    /// The pause between tries. systemd restarts far more often than a server should be asked.
    const MAX_PAUSE: Seconds = Seconds(30);
    for source in missing(&Layers::default(), layers) {
        let mut progress: Progress = store.bookmark(&source.key()).unwrap_or_default();
        let now = Time::now();
        if let Some(cause) = &progress.problem
            && progress.tried_with == source.settings
            && progress.next_try(MAX_PAUSE, Some(MAX_PAUSE.0), now) > now
        {
            return Err(refusal(&source, cause));
        }
        let fetched = fetch(&source, &mut progress);
        store.save_bookmark(&source.key(), &progress)?;
        if let Change::Feed { set, holder, entries } = fetched?.change {
            *layers.sets.entry(set).or_default().held_by_mut(&holder) = entries;
        }
    }
    Ok(())
}
