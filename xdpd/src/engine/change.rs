//! The changes that the engine can be asked to make.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use xdpd_lists::Prefix;

use xdpd_policy::{
    Action, DeviceName, Entries, Forward, Guard, GuardMode, Holder, Interface, Layers, Name, Pool,
    Rule, SetConfig, Time,
};

#[derive(Clone)]
pub enum Change {
    Attach(Vec<DeviceName>, Interface),
    Detach(Vec<DeviceName>),
    DetachAll,
    AddRule {
        rule: Arc<Rule>,
        before: Option<Name>,
    },
    ReplaceRule {
        rule: Arc<Rule>,
        /// Whether the old rule's expiry stands in for the new one's.
        keeps_expiry: bool,
    },
    DeleteRule(Name),
    AddEntries {
        set: Name,
        holder: Holder,
        prefixes: Vec<Prefix>,
        expiry: Option<Time>,
    },
    RemoveEntries {
        set: Name,
        holder: Holder,
        prefixes: Vec<Prefix>,
    },
    /// Replaces one holder's entries, and keeps that holder's single edits from `since` on.
    LoadSet {
        set: Name,
        holder: Holder,
        entries: Entries,
        since: Instant,
    },
    DestroySet(Name),
    SetPool(Name, Pool),
    DeletePool(Name),
    SetForward(Name, Forward),
    DeleteForward(Name),
    SetGuard(Guard),
    /// Replaces all the guard's rules.
    GuardRules(Arc<[Arc<Rule>]>),
    Reset,
    Reload(Layers),
    /// The lists that `config` names, read again.
    ReloadSet {
        set: Name,
        config: Arc<SetConfig>,
        entries: Entries,
    },
}

impl Change {
    /// Whether it touches nothing but single entries.
    pub fn is_edit(&self) -> bool {
        matches!(self, Self::AddEntries { .. } | Self::RemoveEntries { .. })
    }

    /// Whether it may depend on more of the host than the kernel announces.
    pub fn concerns_the_host(&self) -> bool {
        match self {
            Self::AddRule { rule, .. } | Self::ReplaceRule { rule, .. } => {
                matches!(rule.action, Action::Forward(_) | Action::Route)
            }
            Self::DeleteRule(_)
            | Self::GuardRules(_)
            | Self::LoadSet { .. }
            | Self::ReloadSet { .. }
            | Self::DestroySet(_) => false,
            other => !other.is_edit(),
        }
    }

    pub fn is_ban(&self) -> bool {
        matches!(self, Self::AddEntries { set, .. } if set.is_block())
    }

    /// Whether a wait for confirmation neither refuses it nor undoes it.
    pub fn is_defence(&self) -> bool {
        self.is_ban() || matches!(self, Self::GuardRules(_))
    }

    /// These are the ways out of a lockout, so they do not wait for a disk with room.
    pub fn only_removes(&self) -> bool {
        matches!(
            self,
            Self::Detach(_)
                | Self::DetachAll
                | Self::DeleteRule(_)
                | Self::RemoveEntries { .. }
                | Self::DestroySet(_)
                | Self::DeletePool(_)
                | Self::DeleteForward(_)
                | Self::SetGuard(Guard { mode: Some(GuardMode::Off | GuardMode::Report), .. })
                | Self::Reset
        )
    }

    pub fn is_reload(&self) -> bool {
        matches!(self, Self::Reload(_))
    }

    pub fn reads_the_file(&self) -> bool {
        matches!(self, Self::Reload(_) | Self::ReloadSet { .. })
    }
}

/// For the log.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn json(value: &impl serde::Serialize) -> String {
            serde_json::to_string(value).unwrap_or_default().chars().take(1000).collect()
        }
        match self {
            Self::Attach(names, settings) => write!(f, "attach {} {}", some(names), json(settings)),
            Self::Detach(names) => write!(f, "detach {}", some(names)),
            Self::DetachAll => write!(f, "detach all"),
            Self::AddRule { rule, .. } => write!(f, "add rule {} {}", rule.name, json(rule)),
            Self::ReplaceRule { rule, .. } => {
                write!(f, "replace rule {} {}", rule.name, json(rule))
            }
            Self::DeleteRule(name) => write!(f, "delete rule {name}"),
            Self::AddEntries { set, prefixes, expiry, .. } => {
                write!(f, "add {} to set {set}", some(prefixes))?;
                expiry.map_or(Ok(()), |time| write!(f, " until {time}"))
            }
            Self::RemoveEntries { set, prefixes, .. } => {
                write!(f, "remove {} from set {set}", some(prefixes))
            }
            Self::LoadSet { set, entries, .. } => {
                write!(f, "load {} entries into set {set}", entries.len())
            }
            Self::DestroySet(name) => write!(f, "destroy set {name}"),
            Self::SetPool(name, settings) => write!(f, "set pool {name} {}", json(settings)),
            Self::DeletePool(name) => write!(f, "delete pool {name}"),
            Self::SetForward(name, settings) => write!(f, "set forward {name} {}", json(settings)),
            Self::DeleteForward(name) => write!(f, "delete forward {name}"),
            Self::SetGuard(settings) => write!(f, "set guard {}", json(settings)),
            Self::GuardRules(rules) => write!(f, "give the guard {} rules", rules.len()),
            Self::Reset => write!(f, "reset"),
            Self::Reload(_) => write!(f, "reload"),
            Self::ReloadSet { set, .. } => write!(f, "reload set {set}"),
        }
    }
}

/// The first few, and how many more there are.
pub fn some(items: &[impl fmt::Display]) -> String {
    const SHOWN: usize = 8;
    let shown = items.iter().take(SHOWN).join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
