//! `top` for a pipe: the time and some key=value pairs on each line.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use super::feed::{Feed, Update};
use super::rates::{Attack, Rates};
use crate::failure::Result;
use crate::output::{complain, plain};
use crate::words::whole;

pub async fn run(mut feed: Feed) -> Result {
    while let Some(update) = feed.recv().await {
        match update {
            Update::Rates(rates) => io::stdout().write_all(describe(&rates).as_bytes())?,
            Update::Disconnected => complain("xdpctl", "xdpd is unreachable; waiting for it"),
        }
    }
    Ok(())
}

/// A line of totals, and one for each attack and each row that is not idle.
pub fn describe(rates: &Rates) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(rates.time_ms.max(0) as u64);
    let time = humantime::format_rfc3339_millis(time);
    let [pps, bps, redirects, lost] =
        [rates.packets, rates.bits, rates.redirects, rates.lost].map(whole);
    let mut text = format!("{time} total pps={pps} bps={bps} redirects={redirects} lost={lost}\n");
    for Attack { interface, is_sure, summary, .. } in &rates.attacks {
        let (interface, summary) = (plain(interface), plain(summary));
        text += &format!("{time} attack={interface} sure={is_sure} summary=\"{summary}\"\n");
    }
    for table in &rates.tables {
        for row in table.rows.iter().filter(|row| row.rate > 0.0) {
            text += &time.to_string();
            for ((_, key), cell) in table.columns.iter().zip(&row.cells) {
                let value = cell.full();
                let quote = if value.contains(' ') { "\"" } else { "" };
                text += &format!(" {key}={quote}{value}{quote}");
            }
            text.push('\n');
        }
    }
    text
}
