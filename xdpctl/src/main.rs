//! The command-line client of xdpd. It speaks gRPC and nothing else: it never touches BPF.

mod cli;
mod client;
mod commands;
mod failure;
mod output;
mod pcap;
mod signals;
mod top;
mod words;

use std::process::ExitCode;

use clap::Parser;

use cli::Cli;
use output::Output;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let output = Output::new(cli.output);
    match commands::run(cli, output).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(output),
    }
}
