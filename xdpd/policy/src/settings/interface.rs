//! The settings of an interface.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::table::define_settings;
use crate::error::quoted;
use crate::text::{keywords, text_value};
use crate::{Action, Rate};

/// Calls a macro with every row. `table.rs` explains the rows.
#[macro_export]
macro_rules! interface_settings {
    ($apply:ident) => {
        $apply! {
            Interface, InterfaceSettings;
            /// auto (native, else generic), native or generic
            mode (Mode, "MODE", mode() = Mode::Auto)
            /// The action for a packet that matches no rule
            default (Action, "ACTION", default_action())
            /// The action for a malformed frame
            malformed (Action, "ACTION", malformed_action())
            /// The action for ARP, neighbour discovery, MLD and LACP if the policy would drop them
            neighbors (Action, "ACTION", neighbors_action())
            /// Whether banned sources are dropped here
            block (bool, "BOOL", blocks() = true)
            /// Whether the NIC accepts frames for other hosts
            promiscuous (bool, "BOOL", is_promiscuous() = false)
            /// How long to defer NAPI so that redirects leave in bulks: a time like 50us, or off
            batching (Batching, "TIME", batching() = Batching(Duration::ZERO))
            /// Whether a reload fails while the interface is absent
            required (bool, "BOOL", is_required() = false)
            /// Whether the guard looks for floods here
            guard (bool, "BOOL", is_guarded() = true)
            /// The link's rate, like 10gbit, by which the guard tells that it is full. The
            /// default is the NIC's speed
            capacity (LinkRate, "RATE")
        }
    };
}

interface_settings!(define_settings);

impl Interface {
    pub fn default_action(&self) -> &Action {
        self.default.as_ref().unwrap_or(&Action::Pass)
    }

    fn malformed_action(&self) -> &Action {
        self.malformed.as_ref().unwrap_or(&Action::Drop)
    }

    fn neighbors_action(&self) -> &Action {
        self.neighbors.as_ref().unwrap_or(&Action::Pass)
    }

    /// The interface's own actions, each with its key.
    pub fn actions(&self) -> [(&'static str, &Action); 3] {
        [
            ("default", self.default_action()),
            ("malformed", self.malformed_action()),
            ("neighbors", self.neighbors_action()),
        ]
    }

    pub fn drops_by_default(&self) -> bool {
        self.default_action().drops()
    }
}

keywords!(Mode, "a mode": Auto = "auto", Native = "native", Generic = "generic");

/// How long NAPI is deferred. Zero leaves the NIC's own setting alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batching(pub Duration);

impl FromStr for Batching {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time =
            if text == "off" { Some(Duration::ZERO) } else { humantime::parse_duration(text).ok() };
        time.filter(|time| *time <= Duration::from_millis(10)).map(Self).ok_or_else(|| {
            format!("{} is not a time of up to 10ms, like 50us; or use off", quoted(text))
        })
    }
}

impl fmt::Display for Batching {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Duration::ZERO => f.write_str("off"),
            time => humantime::format_duration(time).fmt(f),
        }
    }
}

text_value!(Batching);

/// A rate in bits a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkRate(pub u64);

impl FromStr for LinkRate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Rate::BitsPerSecond(bits)) => Ok(Self(bits)),
            _ => Err(format!(
                "{} is not a rate in bits; write it like 500mbit or 10gbit",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for LinkRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Rate::BitsPerSecond(self.0).fmt(f)
    }
}

text_value!(LinkRate);
