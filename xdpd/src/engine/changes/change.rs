//! The changes that the engine can be asked to make.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::error::quoted;
use xdpd_policy::{
    Action, DeviceName, Entries, Forward, Guard, GuardMode, Hold, Holder, HolderFilter, Interface,
    Layers, Name, Network, Oversight, Pool, Rule, SetConfig, Share,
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
        /// Whether the new rule keeps the old rule's expiry.
        keeps_expiry: bool,
    },
    DeleteRule(Name),
    AddEntries {
        set: Name,
        holder: Holder,
        prefixes: Vec<Prefix>,
        hold: Hold,
        /// Selects the limit on how wide the prefixes may be.
        oversight: Oversight,
    },
    RemoveEntries {
        set: Name,
        holders: HolderFilter,
        prefixes: Vec<Prefix>,
    },
    /// Sets or removes (`None`) some entries of a source such as CrowdSec or the fleet.
    Follow {
        set: Name,
        holder: Holder,
        edits: Vec<(Prefix, Option<Hold>)>,
    },
    /// Replaces a feed's list.
    Feed {
        set: Name,
        holder: Holder,
        entries: Entries,
    },
    /// Replaces the list that a holder has loaded. Entries removed after `since` stay removed.
    LoadSet {
        set: Name,
        holder: Holder,
        entries: Entries,
        since: Instant,
        max_shrink: Option<Share>,
    },
    DestroySet(Name),
    SetPool(Name, Pool),
    DeletePool(Name),
    SetForward(Name, Forward),
    DeleteForward(Name),
    SetGuard(Guard),
    SetNetwork(Name, Network),
    DeleteNetwork(Name),
    /// Replaces all the guard's rules.
    GuardRules(Arc<[Arc<Rule>]>),
    FleetRules(Arc<[Arc<Rule>]>),
    /// Empties the runtime layer. Without `all`, the entries of holders other than `operator` stay.
    Reset {
        all: bool,
    },
    Reload(Layers),
    /// Replaces the entries from a set's list files. `config` is the config they were read with.
    ReloadSet {
        set: Name,
        config: Arc<SetConfig>,
        entries: Entries,
    },
}

impl Change {
    /// Returns whether the change only adds or removes single entries.
    pub fn is_edit(&self) -> bool {
        matches!(self, Self::AddEntries { .. } | Self::RemoveEntries { .. } | Self::Follow { .. })
    }

    /// Returns whether the change may depend on host facts that the kernel does not announce.
    pub fn concerns_the_host(&self) -> bool {
        match self {
            Self::AddRule { rule, .. } | Self::ReplaceRule { rule, .. } => {
                matches!(rule.action, Action::Forward(_) | Action::Route)
            }
            Self::DeleteRule(_)
            | Self::GuardRules(_)
            | Self::FleetRules(_)
            | Self::Feed { .. }
            | Self::LoadSet { .. }
            | Self::ReloadSet { .. }
            | Self::DestroySet(_) => false,
            other => !other.is_edit(),
        }
    }

    pub fn is_ban(&self) -> bool {
        matches!(self, Self::AddEntries { set, .. } if set.is_block())
    }

    /// Returns whether the change is allowed while confirmation is pending, and survives rollback.
    pub fn is_defence(&self) -> bool {
        self.is_ban()
            || matches!(
                self,
                Self::GuardRules(_) | Self::FleetRules(_) | Self::Follow { .. } | Self::Feed { .. }
            )
    }

    /// Returns whether this is a removal. Removals end lockouts, so they run even on a full disk.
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
                | Self::SetNetwork(
                    _,
                    Network { mode: Some(GuardMode::Off | GuardMode::Report), .. }
                )
                | Self::DeleteNetwork(_)
                | Self::Reset { .. }
        )
    }

    pub fn is_reload(&self) -> bool {
        matches!(self, Self::Reload(_))
    }

    pub fn reads_the_file(&self) -> bool {
        matches!(self, Self::Reload(_) | Self::ReloadSet { .. })
    }
}

/// Describes the change for the log.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn json(value: &impl serde::Serialize) -> String {
            serde_json::to_string(value).unwrap_or_default().chars().take(1000).collect()
        }
        match self {
            Self::Attach(names, settings) => {
                write!(f, "attach {} {}", short_list(names), json(settings))
            }
            Self::Detach(names) => write!(f, "detach {}", short_list(names)),
            Self::DetachAll => write!(f, "detach all"),
            Self::AddRule { rule, .. } => write!(f, "add rule {} {}", rule.name, json(rule)),
            Self::ReplaceRule { rule, .. } => {
                write!(f, "replace rule {} {}", rule.name, json(rule))
            }
            Self::DeleteRule(name) => write!(f, "delete rule {name}"),
            Self::AddEntries { set, prefixes, hold, holder, .. } => {
                write!(f, "add {} to set {set}", short_list(prefixes))?;
                hold.expiry.map_or(Ok(()), |time| write!(f, " until {time}"))?;
                if !holder.is_the_operator() {
                    write!(f, " by {}", quoted(holder.shown()))?;
                }
                hold.reason().map_or(Ok(()), |reason| write!(f, " for {}", quoted(reason)))
            }
            Self::RemoveEntries { set, prefixes, holders } => {
                write!(f, "remove {} from set {set}", short_list(prefixes))?;
                holders.name.iter().try_for_each(|holder| write!(f, " by {}", quoted(holder)))
            }
            Self::Follow { set, holder, edits } => {
                write!(f, "change {} entries of {holder} in set {set}", edits.len())
            }
            Self::LoadSet { set, entries, .. } | Self::Feed { set, entries, .. } => {
                write!(f, "load {} entries into set {set}", entries.len())
            }
            Self::DestroySet(name) => write!(f, "destroy set {name}"),
            Self::SetPool(name, settings) => write!(f, "set pool {name} {}", json(settings)),
            Self::DeletePool(name) => write!(f, "delete pool {name}"),
            Self::SetForward(name, settings) => write!(f, "set forward {name} {}", json(settings)),
            Self::DeleteForward(name) => write!(f, "delete forward {name}"),
            Self::SetGuard(settings) => write!(f, "set guard {}", json(settings)),
            Self::SetNetwork(name, settings) => write!(f, "set network {name} {}", json(settings)),
            Self::DeleteNetwork(name) => write!(f, "delete network {name}"),
            Self::GuardRules(rules) => write!(f, "give the guard {} rules", rules.len()),
            Self::FleetRules(rules) => write!(f, "take {} rules from the fleet", rules.len()),
            Self::Reset { all: false } => write!(f, "reset"),
            Self::Reset { all: true } => write!(f, "reset all"),
            Self::Reload(_) => write!(f, "reload"),
            Self::ReloadSet { set, .. } => write!(f, "reload set {set}"),
        }
    }
}

/// Joins the first few items with commas, and ends with "and 5 more" if there are others.
pub fn short_list(items: &[impl fmt::Display]) -> String {
    const SHOWN: usize = 8;
    let shown = items.iter().take(SHOWN).join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
