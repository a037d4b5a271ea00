//! The guard for servers behind a router or a bridge, and its records of their attacks.

mod asymmetry;
mod connections;
mod forwarding;
mod records;
mod restraint;
mod settings;
mod victims;

use serde_json::Value;
use xdpd_lab::attack::{Forwarding, Victim};

use crate::guard::ENFORCE;

/// A server behind a router with the guard. `more` may add keys to `[guard]`, and then sections.
fn router(more: &str) -> Victim {
    Victim::behind(Forwarding::Kernel, &format!("{ENFORCE}\n{more}"))
}

fn destinations(attacks: &[Value]) -> Vec<&str> {
    attacks.iter().map(|attack| attack["destination"].as_str().unwrap()).collect()
}

/// Runs a trial for each value. A `Lab` moves its thread into new namespaces, so each needs its own.
fn for_each<T: Send + std::fmt::Debug>(
    values: impl IntoIterator<Item = T>,
    trial: impl Fn(T) + Sync,
) {
    for value in values {
        println!("== {value:?}");
        std::thread::scope(|scope| scope.spawn(|| trial(value)).join().unwrap());
    }
}
