//! `xdpctl capture`

mod format;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};
use tonic::Streaming;
use xdpd_proto::v1::{CaptureRequest, CaptureResponse, Rule};

use crate::cli::CaptureArgs;
use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::complain;
use crate::pcap::{Encoder, create, refuse_terminal};
use crate::signals::interruption;
use crate::words::counted;
use format::Format;

/// After SIGINT or SIGTERM, how long to wait for the remaining output to be read.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Counts {
    captured: u64,
    skipped: u64,
}

pub async fn run(daemon: &Address, arguments: CaptureArgs) -> Result {
    let CaptureArgs { interface, actions, rule, sample, count, snap_length, write, filter } =
        arguments;
    if write.as_deref() == Some(Path::new("-")) {
        refuse_terminal(&io::stdout())?;
    }
    let (interface, rule) = (interface.unwrap_or_default(), rule.unwrap_or_default());
    let filter = Some(filter.0).filter(|given| *given != Rule::default());
    let mut client = daemon.connect_to_current().await?;
    let request =
        CaptureRequest { interface: interface.clone(), actions, rule, sample, snap_length, filter };
    let mut stream = client.capture(request).await?.into_inner();
    // Wait until the capture has started, so that a mistyped flag does not empty the file.
    let chosen = next(&mut stream).await?.interface;
    let interface = if interface.is_empty() { chosen } else { interface };
    let file = create(write.as_deref().unwrap_or(Path::new("-")))?;
    let reader_gone = reader_gone(file.try_clone()?);
    let (chunks, written) = spawn_writer(file);
    let mut interruption = std::pin::pin!(interruption()?);
    complain("xdpctl", &format!("capturing on {interface}"));

    let mut format = match write {
        Some(_) => Format::Pcapng(Encoder::new(&interface, snap_length)?),
        None => Format::Lines(Vec::new()),
    };
    let mut counts = Counts::default();
    let max_packets = count.unwrap_or(u64::MAX);
    let (ended, is_interrupted) = tokio::select! {
        ended = copy(&mut stream, &mut format, &chunks, max_packets, &mut counts) => (ended, false),
        () = reader_gone => (Ok(()), false),
        () = chunks.closed() => (Ok(()), false),
        () = &mut interruption => (Ok(()), true),
    };
    drop(stream);
    format.finish(counts.skipped)?;
    let finish = async move {
        let _ = chunks.send(format.take()).await;
        drop(chunks);
        written.await.unwrap_or(Ok(()))
    };
    let give_up = async {
        if !is_interrupted {
            interruption.await;
        }
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    let written = tokio::select! {
        written = finish => written,
        () = give_up => Err(io::Error::other("its reader has stalled")),
    };
    let Counts { captured, skipped } = counts;
    complain("xdpctl", &format!("{} captured, {skipped} skipped", counted(captured, "packet")));
    if skipped > 0 {
        complain("note", "to skip fewer, raise --sample or lower --snap-length");
    }
    ended?;
    Ok(written?)
}

async fn next(stream: &mut Streaming<CaptureResponse>) -> Result<CaptureResponse> {
    stream.message().await?.ok_or_else(|| Failure::Unreachable("xdpd ended the capture".into()))
}

async fn copy(
    stream: &mut Streaming<CaptureResponse>,
    format: &mut Format,
    chunks: &mpsc::Sender<Vec<u8>>,
    max_packets: u64,
    counts: &mut Counts,
) -> Result {
    // Reserve channel space before taking a chunk, so that an interruption loses no chunk.
    while counts.captured < max_packets
        && let Ok(room) = chunks.reserve().await
    {
        room.send(format.take());
        let CaptureResponse { packets, skipped, .. } = next(stream).await?;
        counts.skipped = skipped;
        for packet in packets.iter().take((max_packets - counts.captured) as usize) {
            format.add(packet)?;
            counts.captured += 1;
        }
    }
    Ok(())
}

/// Writes on a thread of its own, so that a stalled reader blocks neither signals nor pings.
fn spawn_writer(mut file: File) -> (mpsc::Sender<Vec<u8>>, oneshot::Receiver<io::Result<()>>) {
    let (chunks, mut queue) = mpsc::channel::<Vec<u8>>(2);
    let (done, written) = oneshot::channel();
    thread::spawn(move || {
        let mut chunks = std::iter::from_fn(|| queue.blocking_recv());
        let _ = done.send(chunks.try_for_each(|chunk| file.write_all(&chunk)));
    });
    (chunks, written)
}

/// Completes when a pipe loses its reader, even while there is nothing to write to it.
async fn reader_gone(file: File) {
    // `from_file` would set O_NONBLOCK, which the writer's duplicate descriptor shares.
    match pipe::Sender::from_file_unchecked(file) {
        Ok(pipe) => drop(pipe.ready(Interest::ERROR).await),
        Err(_) => std::future::pending().await,
    }
}
