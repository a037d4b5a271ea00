//! Asks the daemon's `Explain` call what the real program would do with frames.

use xdpd_lab::Daemon;
use xdpd_proto::v1::{ExplainRequest, Fate};

pub fn fates(
    daemon: &Daemon,
    interface: &str,
    frames: impl IntoIterator<Item = Vec<u8>>,
) -> Vec<Fate> {
    let request = ExplainRequest {
        interface: interface.into(),
        frames: frames.into_iter().collect(),
        ..Default::default()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let answers = daemon.client().await.explain(tokio_stream::once(request)).await;
        let (mut answers, mut fates) = (answers.unwrap().into_inner(), Vec::new());
        while let Some(answer) = answers.message().await.unwrap() {
            fates.extend(
                answer.explanations.into_iter().map(|explanation| explanation.fate.unwrap()),
            );
        }
        fates
    })
}

/// The CPU to which each frame would be steered if it arrived on eth0.
pub fn cpus(daemon: &Daemon, frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<u32> {
    fates(daemon, "eth0", frames)
        .iter()
        .map(|fate| fate.cpu.unwrap_or_else(|| panic!("{fate:?}")))
        .collect()
}
