//! The `Explain` call. It takes a stream of frames, and optionally a config to try the frames on.

use std::path::PathBuf;

use tokio::runtime::Handle;
use tonic::Streaming;
use xdpd_policy::DeviceName;
use xdpd_policy::error::{Result, bail, error};
use xdpd_proto::v1::{ExplainRequest, ExplainResponse, TrialConfig};

use super::requests::parse;
use super::streams::{self, Sink};
use crate::config::{Config, Sent, Source};
use crate::daemon::Daemon;
use crate::insight::explain::Explainer;
use crate::insight::frames::{self, Frame};

const MAX_LIST_BYTES: usize = 256 << 20;
const FRAMES_PER_ANSWER: usize = 4096;

/// Explains each frame until the client has sent the last. Blocks.
pub fn answer(
    daemon: &Daemon,
    mut request: ExplainRequest,
    mut rest: Streaming<ExplainRequest>,
    sink: &mut Sink<ExplainResponse>,
) -> Result<()> {
    let named = Some(&request.interface).filter(|name| !name.is_empty());
    let interface: Option<DeviceName> = named.map(|name| parse("interface", name)).transpose()?;
    let rx_queue = u16::try_from(request.rx_queue)
        .map_err(|_| error!(Invalid, "rx_queue is at most 65535"))?;
    let trial = request.config.take();
    let mut next = || {
        let next = Handle::current().block_on(streams::next(&mut rest));
        next.map_err(|status| error!(Invalid, "{}", status.message()))
    };

    let (mut lists, mut room, mut more) = (Sent::default(), MAX_LIST_BYTES, true);
    loop {
        for piece in std::mem::take(&mut request.lists) {
            let size = piece.contents.len() + piece.path.len() + piece.file.len() + 64;
            let Some(left) = room.checked_sub(size) else {
                bail!(
                    Exhausted,
                    "the lists of a config to try may have 256 MiB in all; compress them"
                );
            };
            room = left;
            let file = if piece.file.is_empty() { &piece.path } else { &piece.file };
            lists.append(piece.path.as_ref(), file.as_ref(), &piece.contents);
        }
        if !more || !request.frames.is_empty() || !request.packets.is_empty() {
            break;
        }
        (more, request) = next()?.map_or((false, ExplainRequest::default()), |next| (true, next));
    }
    let config = trial.map(|trial| load(&trial, &lists)).transpose()?;
    let snapshot = daemon.engine.snapshot();
    let tried = config.as_ref().map(|config| &config.layers.file.policy);
    let policy = tried.filter(|policy| !policy.interfaces.is_empty());
    let interface = interface
        .map_or_else(|| policy.unwrap_or(&snapshot.policy).only_interface().cloned(), Ok)?;
    let host = snapshot.host.clone();
    drop(snapshot);
    let mut explainer = Explainer::new(&daemon.engine, &interface, rx_queue, config.as_ref())?;
    let warnings = config.map(|config| config.warnings).unwrap_or_default();
    if !warnings.is_empty() && !sink.send(ExplainResponse { warnings, explanations: Vec::new() }) {
        return Ok(());
    }

    while more {
        let built =
            request.packets.iter().map(|fields| frames::build(fields, host.device(&interface)));
        let given = request
            .frames
            .into_iter()
            .map(|bytes| Ok(Frame { bytes, assumed: Default::default() }));
        let mut all = given.chain(built).peekable();
        while all.peek().is_some() {
            let mut explain = |frame: Frame| explainer.explain(&frame.bytes, frame.assumed);
            let batch = all.by_ref().take(FRAMES_PER_ANSWER).map(|frame| explain(frame?));
            let explanations = batch.collect::<Result<_>>()?;
            if !sink.send(ExplainResponse { explanations, warnings: Vec::new() }) {
                return Ok(());
            }
        }
        drop(all);
        (more, request) = next()?.map_or((false, ExplainRequest::default()), |next| (true, next));
    }
    Ok(())
}

fn load(trial: &TrialConfig, lists: &Sent) -> Result<Config> {
    let source = Source { path: trial.name.clone().into(), base_dir: PathBuf::new() };
    source.load_from(&trial.text, lists)
}
