//! The command-line client of xdpd. It speaks gRPC and nothing else: it never touches BPF.

mod cli;
mod client;
mod commands;
mod failure;
mod global_flags;
mod output;
mod pcap;
mod signals;
mod ssh;
mod top;
mod words;

use std::process::ExitCode;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = match global_flags::parse() {
        Ok(cli) => cli,
        Err((cause, output)) => return failure::report_usage(&cause, output),
    };
    let output = cli.output;
    match commands::run(cli).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(output),
    }
}
