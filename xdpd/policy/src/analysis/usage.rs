//! Works out which actions and datapath features a policy uses on each interface.

use std::collections::{BTreeMap, BTreeSet};

use xdpd_abi::fields::Field;
use xdpd_abi::inspection::State;

use crate::{Action, DeviceName, Limit, Over, Per, Policy, Rule};

/// The actions and datapath features that the policy uses on one interface.
#[derive(Clone, Debug, Default)]
pub struct Usage<'a> {
    pub actions: BTreeSet<&'a Action>,
    pub has_rules: bool,
    pub options: OptionsInUse,
    pub matches_vlan: bool,
    /// Whether a rule or the guard relies on the table of flows.
    pub matches_state: bool,
    /// Whether the programs learn which sources are known. If one interface does, they all do.
    pub learns_sources: bool,
    /// Whether the frames that it forwards have to be noted, for `state` or for the known sources.
    pub notes_forwards: bool,
    pub challenges: bool,
    pub sheds: bool,
    /// Whether a rule matches one of the states `listening` and `none`, but not the other.
    pub matches_listening: bool,
    pub matches_payload: bool,
    pub has_exceptions: bool,
    /// The most rate limits that any one rule has.
    pub limits: usize,
    /// Whether any limit is per source or destination. `destination_limits` is for the latter only.
    pub address_limits: bool,
    pub destination_limits: bool,
    pub bans: bool,
    pub has_inspected_rules: bool,
}

macro_rules! define_options_in_use {
    ($($(#[$doc:meta])+ $key:ident ($type:ty, $placeholder:literal))+) => {
        /// For each rule option, whether some rule sets it.
        #[derive(Clone, Debug, Default)]
        pub struct OptionsInUse {
            $(pub $key: bool,)+
        }

        impl OptionsInUse {
            fn add(&mut self, rule: &Rule) {
                $(self.$key |= rule.$key != <$type>::default();)+
            }
        }
    };
}

crate::rule_options!(define_options_in_use);

impl<'a> Usage<'a> {
    fn add(&mut self, rule: &'a Rule) {
        self.actions.insert(&rule.action);
        self.has_rules = true;
        self.options.add(rule);
        self.matches_vlan |= rule.has(Field::Vlan);
        self.limits = self.limits.max(rule.limits.len());
        for per in rule.limits.iter().map(Limit::per) {
            self.address_limits |= per != Per::Rule;
            self.destination_limits |= per == Per::Destination;
        }
        if rule.is_inspected() {
            self.has_inspected_rules = true;
            self.matches_state |= rule.has(Field::State);
            let [listening, none] = [State::Listening, State::Unknown]
                .map(|state| rule.criterion(Field::State).accepts(state as u32));
            self.matches_listening |= listening != none;
            self.matches_payload |= rule.has(Field::Payload);
            self.has_exceptions |= rule.has_exceptions();
            self.challenges |= rule.challenges();
            self.sheds |= rule.has_limit(Over::Shed);
            self.bans |= rule.bans();
        }
    }

    /// A challenge may be a cookie, and otherwise leaves by the same path as one.
    pub fn sends_cookies(&self) -> bool {
        self.options.syncookies || self.challenges
    }

    /// The memory of sources needs the flows too.
    pub fn tracks_flows(&self) -> bool {
        self.matches_state || self.learns_sources
    }

    /// Whether one of the actions is `forward:`.
    pub fn has_forward(&self) -> bool {
        self.actions.iter().any(|action| matches!(action, Action::Forward(_)))
    }

    pub fn rejects(&self) -> bool {
        self.actions.contains(&Action::Reject)
    }
}

impl Policy {
    /// Returns the actions and features that each interface uses, in one pass over the rules.
    pub fn usage(&self) -> BTreeMap<&DeviceName, Usage<'_>> {
        let needs_sources =
            self.guard.is_on() || self.rules.iter().any(|rule| rule.needs_sources());
        let mut everywhere = Usage { matches_state: needs_sources, ..Usage::default() };
        let mut named = Vec::new();
        for rule in &self.rules {
            if rule.interfaces.is_empty() { everywhere.add(rule) } else { named.push(rule) }
        }
        let own = self.interfaces.iter().map(|(name, interface)| {
            let mut usage = everywhere.clone();
            usage.actions.extend(interface.actions().map(|(_, action)| action));
            (name, usage)
        });
        let mut all: BTreeMap<_, _> = own.collect();
        for rule in named {
            for name in self.interfaces_of(rule) {
                all.get_mut(name).into_iter().for_each(|usage| usage.add(rule));
            }
        }
        // A server on another host gets a challenge where this host's listeners get a cookie.
        let forwards = |usage: &Usage<'_>| usage.actions.iter().any(|action| action.forwards());
        let mut learns_sources = needs_sources;
        for usage in all.values_mut().filter(|usage| usage.options.syncookies) {
            usage.challenges |= self.may_forward_syns || forwards(usage);
            learns_sources |= usage.challenges;
        }
        let stateful: BTreeSet<_> =
            all.iter().filter(|(_, usage)| usage.matches_state).map(|(name, _)| *name).collect();
        for usage in all.values_mut() {
            let mut egresses = usage.actions.iter().flat_map(|action| self.egresses(action));
            usage.notes_forwards =
                egresses.any(|egress| learns_sources || stateful.contains(egress));
            usage.learns_sources = learns_sources;
        }
        all
    }
}
