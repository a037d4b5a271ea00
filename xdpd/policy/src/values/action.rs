//! What is done with a packet.

use std::str::FromStr;

use derive_more::Display;
use xdpd_abi::tables::ActionKind;

use crate::Name;
use crate::error::quoted;
use crate::text::text_value;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display(rename_all = "lowercase")]
pub enum Action {
    Pass,
    Drop,
    Tx,
    #[display("cpu:{_0}")]
    Cpu(Name),
    #[display("forward:{_0}")]
    Forward(Name),
    Route,
    Xsk,
    #[display("program:{_0}")]
    Program(Name),
    Reject,
    Continue,
    Challenge,
}

impl Action {
    pub fn kind(&self) -> ActionKind {
        match self {
            Self::Pass => ActionKind::Pass,
            Self::Drop => ActionKind::Drop,
            Self::Tx => ActionKind::Tx,
            Self::Cpu(_) => ActionKind::Cpu,
            Self::Forward(_) => ActionKind::Forward,
            Self::Route => ActionKind::Route,
            Self::Xsk => ActionKind::Xsk,
            Self::Program(_) => ActionKind::Program,
            Self::Reject => ActionKind::Reject,
            Self::Continue => ActionKind::Continue,
            Self::Challenge => ActionKind::Challenge,
        }
    }

    pub fn drops(&self) -> bool {
        matches!(self, Self::Drop | Self::Reject)
    }

    /// Whether a packet may go on to the later rules.
    pub fn continues(&self) -> bool {
        matches!(self, Self::Continue | Self::Challenge)
    }

    /// Whether the action passes or redirects the packet. One that continues leaves that undecided.
    pub fn admits(&self) -> bool {
        !self.drops() && !self.continues()
    }

    /// Whether the packet goes to this host's stack. The `route` action passes packets for local
    /// addresses, and a `program:` target is assumed to do the same.
    pub fn delivers(&self) -> bool {
        match self {
            Self::Pass | Self::Cpu(_) | Self::Route | Self::Program(_) => true,
            Self::Drop | Self::Reject | Self::Continue | Self::Challenge => false,
            Self::Tx | Self::Forward(_) | Self::Xsk => false,
        }
    }

    /// Whether it sends the packet out of a device, on its way to another host.
    pub fn forwards(&self) -> bool {
        matches!(self, Self::Forward(_) | Self::Route)
    }

    /// Whether the frame may leave the driver's receive path, and so lose an offloaded VLAN tag.
    pub fn diverts(&self) -> bool {
        match self {
            Self::Pass | Self::Drop | Self::Continue => false,
            Self::Tx
            | Self::Reject
            | Self::Challenge
            | Self::Cpu(_)
            | Self::Forward(_)
            | Self::Route
            | Self::Xsk
            | Self::Program(_) => true,
        }
    }
}

impl FromStr for Action {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.split_once(':')) {
            ("pass", _) => Ok(Self::Pass),
            ("drop", _) => Ok(Self::Drop),
            ("reject", _) => Ok(Self::Reject),
            ("continue", _) => Ok(Self::Continue),
            ("challenge", _) => Ok(Self::Challenge),
            ("tx", _) => Ok(Self::Tx),
            ("route", _) => Ok(Self::Route),
            ("xsk", _) => Ok(Self::Xsk),
            (_, Some(("cpu", pool))) => pool.parse().map(Self::Cpu),
            (_, Some(("forward", name))) => name.parse().map(Self::Forward),
            (_, Some(("program", name))) => name.parse().map(Self::Program),
            _ => Err(format!(
                "{} is not an action; use pass, drop, reject, continue, challenge, tx, cpu:POOL, \
                 forward:NAME, route, xsk or program:NAME",
                quoted(text)
            )),
        }
    }
}

text_value!(Action);
