//! `xdpctl profile`

use std::time::Duration;

use indicatif::ProgressBar;
use xdpd_proto::v1::{ProfileReport, ProfileRequest, ProgramCost, ThreadCost};

use crate::client::Client;
use crate::failure::Result;
use crate::output::{Output, plain, row, section, table};

pub async fn run(mut client: Client, output: Output, seconds: u32) -> Result {
    let spinner = ProgressBar::new_spinner().with_message(format!("measuring for {seconds} s"));
    spinner.enable_steady_tick(Duration::from_millis(250));
    let answer = client.profile(ProfileRequest { seconds }).await;
    spinner.finish_and_clear();
    Ok(output.show(&answer?.into_inner(), describe)?)
}

fn describe(report: &ProfileReport) -> String {
    let percent = |share: f64| format!("{:.2}", share * 100.0);
    let each = |count: u64, ns: f64| if count == 0 { String::new() } else { format!("{ns:.1}") };
    let programs =
        report.programs.iter().map(|ProgramCost { name, kind, id, runs, ns_per_run, share }| {
            row![name, kind, id, runs, each(*runs, *ns_per_run), percent(*share)]
        });
    let threads =
        report.threads.iter().map(|&ThreadCost { cpu, packets, ns_per_packet, share }| {
            row![cpu, packets, each(packets, ns_per_packet), percent(share)]
        });

    // What was not measured is left out, since a zero would read as "free".
    let mut totals = Vec::new();
    if !report.programs.is_empty() {
        totals.push(row!["programs, by BPF run-time statistics", percent(report.program_share)]);
    }
    if !report.threads.is_empty() {
        let share = report.threads.iter().map(|thread| thread.share).sum();
        totals.push(row!["cpumap threads, by the scheduler", percent(share)]);
    }
    totals.push(row!["all softirqs, by tick accounting", percent(report.softirq_share)]);
    [
        section("Programs", &["NAME", "KIND", "ID", "RUNS", "NS/RUN", "%CORE"], programs),
        section("cpumap threads", &["CPU", "PACKETS", "NS/PACKET", "%CORE"], threads),
        format!("Over {:.1} seconds\n{}", report.seconds, table(&["TOTAL", "%CORE"], totals)),
        report.notes.iter().map(|note| format!("note: {}\n", plain(note))).collect(),
    ]
    .concat()
}
