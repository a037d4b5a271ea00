//! `xdpctl top`: `feed` reads counters, `rates` makes tables, and `screen` or `lines` shows them.

mod feed;
mod layout;
mod lines;
mod rates;
mod screen;
mod table;
mod terminal;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};

use crate::cli::TopArgs;
use crate::client::Address;
use crate::failure::Result;

pub async fn run(address: &Address, arguments: TopArgs) -> Result {
    let feed = feed::start(address.clone(), arguments).await?;
    if io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb") {
        terminal::run(feed).await
    } else {
        lines::run(feed).await
    }
}
