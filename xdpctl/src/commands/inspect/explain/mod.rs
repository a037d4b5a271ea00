//! `xdpctl explain`: streams frames to the daemon, and prints the answers as they come.

mod report;
mod trial;

use std::ops::ControlFlow;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use xdpd_proto::v1::ExplainRequest;

use crate::cli::ExplainArgs;
use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::{Output, complain};
use crate::pcap::{self, Frame, Notes};
use report::{Label, Report};

const BYTES_PER_MESSAGE: usize = 1 << 20;
const FRAMES_PER_MESSAGE: usize = 1024;
/// An empty request is sent after this long without frames, or the daemon would hang up.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub async fn run(daemon: &Address, output: Output, arguments: ExplainArgs) -> Result {
    let ExplainArgs { interface, rx_queue, config, all, pcap, packet } = arguments;
    let (config, lists) = config.as_deref().map(trial::read).transpose()?.unzip();
    let mut report = Report::new(output, config.is_some(), all || pcap.is_none());

    let mut client = daemon.connect_to_current().await?;
    let interface = interface.unwrap_or_default();
    let mut opening = vec![ExplainRequest { interface, rx_queue, config, ..Default::default() }];
    let lists = lists.into_iter().flatten();
    opening.extend(lists.map(|piece| ExplainRequest { lists: vec![piece], ..Default::default() }));
    let (frames, queue) = mpsc::channel(FRAMES_PER_MESSAGE);
    let reader = pcap.map(|path| spawn_reader(&path, frames)).transpose()?;
    if reader.is_none() {
        opening.push(ExplainRequest { packets: vec![packet.0], ..Default::default() });
    }
    let (requests, batches) = mpsc::channel(1);
    let (labels, mut unanswered) = mpsc::unbounded_channel();
    tokio::spawn(batch(queue, requests, labels));

    let requests = tokio_stream::iter(opening).chain(ReceiverStream::new(batches));
    let mut answers = client.explain(requests).await?.into_inner();
    while let Some(answer) = answers.message().await? {
        answer.warnings.iter().for_each(|warning| complain("warning", warning));
        let labelled = answer.explanations.into_iter().map(|explanation| {
            let built = Label { number: explanation.frame, packet: String::new() };
            (unanswered.try_recv().unwrap_or(built), explanation)
        });
        report.add(labelled)?;
    }
    let Some(reader) = reader else { return Ok(()) };
    if !unanswered.is_closed() || !unanswered.is_empty() {
        let cause = "xdpd stopped before it had explained every frame";
        return Err(Failure::Unreachable(cause.into()));
    }
    let (notes, ended) = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    notes.lines().for_each(|note| complain("note", &note));
    ended?;
    Ok(report.sum_up()?)
}

/// Reads on a plain thread. Tokio would wait at exit for a blocking task stuck on a quiet pipe.
fn spawn_reader(path: &Path, frames: mpsc::Sender<Frame>) -> Result<JoinHandle<(Notes, Result)>> {
    let (name, input) = pcap::open(path)?;
    Ok(thread::spawn(move || {
        let mut notes = Notes::default();
        let ended = pcap::read(input, &mut notes, |frame| match frames.blocking_send(frame) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        });
        (notes, ended.map_err(|cause| Failure::Failed(format!("{name}: {cause}"))))
    }))
}

/// Batches the waiting frames into requests, and queues a label for each frame's answer.
async fn batch(
    mut frames: mpsc::Receiver<Frame>,
    requests: mpsc::Sender<ExplainRequest>,
    labels: mpsc::UnboundedSender<Label>,
) {
    loop {
        let mut next = match timeout(KEEP_ALIVE, frames.recv()).await {
            Ok(None) => return,
            waited => waited.unwrap_or(None),
        };
        let (mut request, mut size) = (ExplainRequest::default(), 0);
        while let Some(Frame { number, bytes, .. }) = next.take() {
            let _ = labels.send(Label { number, packet: pcap::summarize(&bytes) });
            size += bytes.len();
            request.frames.push(bytes);
            if size < BYTES_PER_MESSAGE && request.frames.len() < FRAMES_PER_MESSAGE {
                next = frames.try_recv().ok();
            }
        }
        if requests.send(request).await.is_err() {
            return;
        }
    }
}
