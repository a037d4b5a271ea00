//! Posts an event when an attack starts and ends, from a thread that nothing waits for.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use tracing::warn;
use ureq::Agent;
use xdpd_policy::Url;
use xdpd_policy::error::one_line;
use xdpd_proto::v1;

use super::attack::Attack;
use crate::transport::http;

const VERSION: u32 = 1;
const MOST_WAITING: usize = 64;
const PATIENCE: Duration = Duration::from_secs(5);
/// Before each try. The first may meet the very flood that it tells of.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];

type Failure = Arc<Mutex<Option<String>>>;

#[derive(Default)]
pub struct Webhooks {
    /// Made with the first event.
    queue: Option<SyncSender<(Url, String)>>,
    failure: Failure,
}

impl Webhooks {
    pub fn send(&mut self, url: &Url, attack: &Attack) {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let event = serde_json::json!({
            "version": VERSION,
            "event": if attack.is_over { "attack_ended" } else { "attack_started" },
            "host": host.to_string_lossy(),
            "text": attack.headline(),
            "attack": v1::Attack::from(attack),
        });
        let queue = self.queue.get_or_insert_with(|| spawn(self.failure.clone()));
        if queue.try_send((url.clone(), event.to_string())).is_err() {
            note(&self.failure, url, Err("too many events are waiting".into()));
        }
    }

    /// Why the latest event was lost.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn spawn(failure: Failure) -> SyncSender<(Url, String)> {
    let (queue, events) = mpsc::sync_channel::<(Url, String)>(MOST_WAITING);
    let agent = http::client(PATIENCE).build().new_agent();
    let deliver = move || {
        for (url, event) in events {
            let mut outcome = Ok(());
            let _ = PAUSES.into_iter().any(|pause| {
                thread::sleep(pause);
                outcome = post(&agent, &url, &event);
                outcome.is_ok()
            });
            note(&failure, &url, outcome);
        }
    };
    // Without the thread the queue is closed, and each event says so.
    drop(thread::Builder::new().name("webhook".into()).spawn(deliver));
    queue
}

fn post(agent: &Agent, url: &Url, event: &str) -> Result<(), String> {
    match agent.post(&url.0).content_type("application/json").send(event) {
        Ok(answer) if answer.status().is_success() => Ok(()),
        Ok(answer) if answer.status().is_redirection() => {
            Err(format!("it answered {}; give the URL that it moved to", answer.status()))
        }
        Ok(answer) => Err(format!("it answered {}", answer.status())),
        Err(cause) => Err(http::describe(cause)),
    }
}

fn note(failure: &Failure, url: &Url, outcome: Result<(), String>) {
    let message = |cause: String| {
        format!("the webhook at {} missed an event: {}", url.host(), one_line(&cause))
    };
    let message = outcome.err().map(message).inspect(|it| warn!("guard: {it}"));
    *failure.lock().unwrap_or_else(PoisonError::into_inner) = message;
}
