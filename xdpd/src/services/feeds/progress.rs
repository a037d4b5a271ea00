//! Tracks when a source was last polled and with what result, and computes when it is next due.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xdpd_policy::error::Error;
use xdpd_policy::{Digest, Seconds, Time};

const FIRST_RETRY: u32 = 5;
/// The maximum back-off in seconds, unless the source's normal interval is longer.
const MAX_RETRY: u32 = 300;
const MAX_RETRY_AFTER: u64 = 86_400;

pub struct Failure {
    pub cause: String,
    /// Whether the server was unreachable or failed to answer. An outage is retried sooner.
    pub is_outage: bool,
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn outage(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_outage: true, retry_after: None }
    }

    pub fn refusal(cause: impl ToString) -> Self {
        Self { is_outage: false, ..Self::outage(cause) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::refusal(error.message)
    }
}

/// Describes the list in force, so that the next request can be conditional.
#[derive(Clone, Serialize, Deserialize)]
pub struct CachedList {
    pub etag: Option<String>,
    pub last_modified: Option<String>,
    pub list: Digest,
    /// A hash of the options that the list was read with.
    pub read_with: Digest,
    /// A hash of the options that select entries from the list.
    pub chosen_with: Digest,
}

/// A source's polling state. It is stored for feeds, so that a restart keeps to the schedule.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub tried_at: Option<Time>,
    /// A hash of the settings at the last try. If they change, the source is due at once.
    pub tried_with: Digest,
    pub succeeded_at: Option<Time>,
    pub problem: Option<String>,
    pub copy: Option<CachedList>,
    failures_in_a_row: u32,
    is_outage: bool,
    /// The server's `Retry-After`, in seconds.
    retry_after: u64,
    /// From 0 to 1. It keeps hosts that started together from polling together.
    jitter: f64,
    /// The failures since the daemon started.
    #[serde(skip)]
    pub failures: u64,
    /// When CrowdSec last sent all of its decisions, if no poll has been missed since.
    #[serde(skip)]
    pub synced_at: Option<Time>,
    /// Until then, CrowdSec may still be busy with a large import.
    #[serde(skip)]
    pub import_ends_at: Option<Time>,
}

impl Progress {
    pub fn begin(&mut self, settings: Digest, now: Time) {
        if self.tried_with != settings {
            (self.failures_in_a_row, self.synced_at) = (0, None);
        }
        (self.tried_at, self.tried_with, self.jitter) = (Some(now), settings, fastrand::f64());
    }

    pub fn succeed(&mut self, now: Time) {
        (self.succeeded_at, self.problem) = (Some(now), None);
        (self.failures_in_a_row, self.retry_after) = (0, 0);
    }

    pub fn fail(&mut self, failure: &Failure, now: Time) {
        (self.tried_at, self.problem) = (Some(now), Some(failure.cause.clone()));
        (self.is_outage, self.synced_at) = (failure.is_outage, None);
        self.retry_after =
            failure.retry_after.map_or(0, |wait| wait.as_secs().min(MAX_RETRY_AFTER));
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        self.failures += 1;
    }

    /// Counts a failure for a feed with no list at startup: its last try may have crashed xdpd.
    pub fn retry_soon(&mut self) {
        self.is_outage |= self.failures_in_a_row == 0;
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
    }

    /// Returns when the next poll is due. The back-off is capped at `longest` seconds, or at the
    /// normal interval if that is longer.
    pub fn next_try(&self, Seconds(interval): Seconds, longest: Option<u32>, now: Time) -> Time {
        // A clock that has been set back must not postpone the poll for ever.
        let Some(tried_at) = self.tried_at.filter(|&time| time <= now.after_seconds(60)) else {
            return now;
        };
        let longest = longest.unwrap_or(MAX_RETRY).max(interval);
        let backed_off =
            |count: u32| FIRST_RETRY.min(interval).saturating_mul(1 << count.min(24)).min(longest);
        let wait = match self.failures_in_a_row.checked_sub(1) {
            None => interval,
            Some(count) if self.is_outage => backed_off(count),
            Some(count) => backed_off(count).max(interval),
        };
        let seconds = u64::from(wait).max(self.retry_after) as f64 * (1.0 + self.jitter / 10.0);
        Time::from_millis(tried_at.millis().saturating_add((seconds * 1000.0) as i64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_is_retried_soon_and_ever_later_and_a_refusal_only_in_turn() {
        let (mut progress, now) = (Progress::default(), Time::from_millis(1 << 40));
        let wait =
            |progress: &Progress| now.until(progress.next_try(Seconds(3600), None, now)).as_secs();
        let after = |progress: &mut Progress, failure| {
            progress.fail(&failure, now);
            wait(progress)
        };
        assert_eq!(wait(&progress), 0);
        let waits = [(); 12].map(|()| after(&mut progress, Failure::outage("down")));
        assert_eq!(waits, [5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600]);
        progress.succeed(now);
        assert_eq!(after(&mut progress, Failure::refusal("a page")), 3600);
        let busy = |seconds| Failure {
            retry_after: Some(Duration::from_secs(seconds)),
            ..Failure::outage("")
        };
        assert_eq!(
            [7200, u64::MAX].map(|seconds| after(&mut progress, busy(seconds))),
            [7200, 86_400]
        );

        let waits = [(); 20].map(|()| {
            progress.begin(Digest::default(), now);
            progress.succeed(now);
            wait(&progress)
        });
        assert!(waits.iter().all(|wait| (3600..=3960).contains(wait)) && waits != [waits[0]; 20]);
        let earlier = now.after_seconds(-86_400);
        assert_eq!(progress.next_try(Seconds(3600), None, earlier), earlier);
    }
}
