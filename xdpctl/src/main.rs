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

use output::Output;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = match global_flags::parse() {
        Ok(cli) => cli,
        Err((cause, format)) => return failure::report_usage(&cause, Output::new(format)),
    };
    let output = Output::new(cli.output);
    match commands::run(cli, output).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(output),
    }
}
