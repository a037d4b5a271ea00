//! Posts an event when an attack starts, changes and ends, from a thread that nothing waits for.

use std::io::Read;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;
use ureq::Agent;
use xdpd_policy::error::one_line;
use xdpd_policy::{Url, WebhookFormat};
use xdpd_proto::v1;

use super::attack::{Attack, News};
use crate::threads;
use crate::transport::http;
use crate::transport::secrets::scrub;

const VERSION: u32 = 1;
/// Hundreds of attacks may start at once.
const MAX_WAITING: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(5);
/// The pause before each try. Retries are needed because the first may be lost in the flood.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(5)];
/// How much of an error response's body is shown.
const ANSWER_BYTES: u64 = 300;

struct Message {
    content_type: &'static str,
    body: String,
}

impl Message {
    fn new(format: WebhookFormat, host: &str, attack: &Attack, news: News) -> Self {
        let text = format!("{host}: {}", attack.headline(news));
        let name = match news {
            News::Started => "attack_started",
            News::Changed => "attack_changed",
            News::Ended => "attack_ended",
        };
        let event = || {
            json!({
                "version": VERSION,
                "event": name,
                "host": host,
                "text": text,
                "attack": v1::Attack::from(attack),
            })
        };
        // Escape the host and interface names, so that they cannot become markup or mentions.
        let body = match format {
            WebhookFormat::Json => event(),
            WebhookFormat::Slack => {
                json!({ "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;") })
            }
            WebhookFormat::Discord => {
                let escaped = r"\*_~`|[]<>"
                    .chars()
                    .fold(text, |text, mark| text.replace(mark, &format!("\\{mark}")));
                json!({ "content": escaped, "allowed_mentions": { "parse": [] } })
            }
            WebhookFormat::Text => {
                return Self { content_type: "text/plain; charset=utf-8", body: text };
            }
        };
        Self { content_type: "application/json", body: body.to_string() }
    }
}

type Failure = Arc<Mutex<Option<String>>>;

#[derive(Default)]
pub struct Webhooks {
    /// The queue and its thread are created with the first event.
    queue: Option<SyncSender<(Url, Message)>>,
    failure: Failure,
}

impl Webhooks {
    pub fn send(&mut self, url: &Url, format: WebhookFormat, attack: &Attack, news: News) {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let message = Message::new(format, &host.to_string_lossy(), attack, news);
        let queue = self.queue.get_or_insert_with(|| spawn(self.failure.clone()));
        if queue.try_send((url.clone(), message)).is_err() {
            note(&self.failure, url, Err("too many events are waiting".into()));
        }
    }

    /// Why the latest event was lost.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}

fn spawn(failure: Failure) -> SyncSender<(Url, Message)> {
    let (queue, events) = mpsc::sync_channel::<(Url, Message)>(MAX_WAITING);
    let agent = http::client(TIMEOUT).build().new_agent();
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
    // If no thread can be started, the queue closes, and each event reports a failure.
    drop(threads::spawn("webhook", deliver));
    queue
}

fn post(agent: &Agent, url: &Url, event: &Message) -> Result<(), String> {
    match agent.post(&url.0).content_type(event.content_type).send(&event.body) {
        Ok(answer) if answer.status().is_success() => Ok(()),
        Ok(answer) if answer.status().is_redirection() => {
            Err(format!("it answered {}; give the URL that it moved to", answer.status()))
        }
        Ok(answer) => {
            let (status, mut start) = (answer.status(), Vec::new());
            // The status is worth showing even if the body breaks off.
            let _ = answer.into_body().into_reader().take(ANSWER_BYTES).read_to_end(&mut start);
            // Scrub the answer: it may repeat the URL, and any part of the path may be the token.
            let path = url.0.path_and_query().map_or("", |path| path.as_str());
            let secrets = path.split(['/', '?', '&', '=']).filter(|part| part.len() >= 6);
            let said = scrub(String::from_utf8_lossy(&start).trim(), secrets.chain(url.secrets()));
            Err(format!("it answered {status}{}{said}", if said.is_empty() { "" } else { ": " }))
        }
        Err(cause) => Err(http::describe(cause)),
    }
}

fn note(failure: &Failure, url: &Url, outcome: Result<(), String>) {
    let message = |cause: String| {
        format!("the webhook at {} missed an event: {}", url.host(), one_line(&cause))
    };
    let message = outcome.err().map(message).inspect(|text| warn!("guard: {text}"));
    *failure.lock() = message;
}
