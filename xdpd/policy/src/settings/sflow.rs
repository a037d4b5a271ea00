//! Where samples are sent as sFlow.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::quoted;
use crate::text::text_value;

const USUAL_PORT: u16 = 6343;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sflow {
    pub collector: Collector,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample: Option<NonZeroU32>,
}

impl Sflow {
    /// One packet in this many is sent.
    pub fn sample(&self) -> u32 {
        self.sample.map_or(1000, NonZeroU32::get)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Collector {
    /// A name or an address.
    pub host: String,
    pub port: u16,
}

impl Collector {
    fn parse(text: &str) -> Option<Self> {
        let bare = text.trim_matches(['[', ']']).parse().map(|ip: IpAddr| (ip, USUAL_PORT).into());
        if let Ok(address) = text.parse::<SocketAddr>().or(bare) {
            return Some(Self { host: address.ip().to_string(), port: address.port() });
        }
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, USUAL_PORT),
        };
        let is_name = host.contains(|c: char| c.is_ascii_alphabetic())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        is_name.then(|| Self { host: host.into(), port })
    }
}

impl FromStr for Collector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).filter(|collector| collector.port != 0).ok_or_else(|| {
            let forms = "192.0.2.9, [2001:db8::9]:6343 or flows.example:6343";
            format!("{} is not a collector; write it like {forms}", quoted(text))
        })
    }
}

impl fmt::Display for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

text_value!(Collector);
