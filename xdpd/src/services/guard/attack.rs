//! One attack, as the log keeps it.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xdpd_guard::{Evidence, Measure, Vector, Volume};
use xdpd_lists::{Block, Prefix};
use xdpd_policy::{DeviceName, Name, Protection, Time};
use xdpd_proto::v1;

const MAX_RULES: usize = 32;

/// What the log and the webhook say about an attack.
#[derive(Clone, Copy, PartialEq)]
pub enum News {
    Started,
    /// It has a new vector, or its rate has doubled.
    Changed,
    Ended,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attack {
    /// Zero until the journal has recorded the attack.
    pub id: u64,
    pub interface: DeviceName,
    pub started_at: Time,
    pub last_seen_at: Time,
    pub is_over: bool,
    pub is_enforced: bool,
    pub peak_packets: f64,
    pub peak_bits: f64,
    pub volume: Volume,
    pub rules: Vec<LoggedRule>,
    pub note: String,
    /// Empty in a record from before attacks had destinations.
    #[serde(default)]
    pub destination: String,
    #[serde(default)]
    pub evidence: BTreeSet<Evidence>,
    #[serde(default)]
    pub network: Option<Name>,
    /// The traffic per second while the flood goes on.
    #[serde(skip)]
    pub rate: Volume,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoggedRule {
    pub name: Name,
    pub measure: String,
    pub text: String,
    pub packets: f64,
    pub bytes: f64,
    pub is_active: bool,
    /// The measure without its matches, by which a later daemon takes the rule up again.
    #[serde(default)]
    pub typed: Option<Measure>,
}

impl Attack {
    pub fn begin(interface: DeviceName, destination: Prefix, protection: &Protection) -> Self {
        Self {
            id: 0,
            interface,
            started_at: Time::now(),
            last_seen_at: Time::now(),
            is_over: false,
            is_enforced: protection.enforces(),
            peak_packets: 0.0,
            peak_bits: 0.0,
            volume: Volume::default(),
            rules: Vec::new(),
            note: String::new(),
            destination: destination.to_string(),
            evidence: BTreeSet::new(),
            network: protection.network.clone(),
            rate: Volume::default(),
        }
    }

    pub fn address(&self) -> Option<Prefix> {
        self.destination.parse::<Block>().ok()?.prefixes().next()
    }

    pub fn vectors(&self) -> BTreeSet<Vector> {
        self.rules.iter().filter_map(|rule| Some(rule.typed.as_ref()?.vector)).collect()
    }

    /// The destination and its network, in words.
    pub fn victim(&self) -> String {
        let network = self.network.as_ref().map(|name| format!(" in network {name}"));
        format!("{}{}", self.destination, network.unwrap_or_default())
    }

    pub fn end(&mut self) {
        self.rules.iter_mut().for_each(|rule| rule.is_active = false);
        (self.is_over, self.rate) = (true, Volume::default());
    }

    /// Adds one step's traffic. `rate` is per second.
    pub fn note_traffic(&mut self, volume: Volume, rate: Volume, protection: &Protection) {
        (self.last_seen_at, self.volume, self.rate) = (Time::now(), self.volume + volume, rate);
        self.is_enforced |= protection.enforces();
        self.network.clone_from(&protection.network);
        self.peak_packets = self.peak_packets.max(rate.packets());
        self.peak_bits = self.peak_bits.max(8.0 * rate.bytes());
    }

    pub fn active_rule(&mut self, name: &Name) -> Option<&mut LoggedRule> {
        self.rules.iter_mut().find(|rule| rule.is_active && rule.name == *name)
    }

    /// Adds a rule. If an active one has this name, it is updated and keeps its counts.
    pub fn note_rule(&mut self, name: &Name, measure: &Measure) {
        self.evidence.insert(measure.evidence);
        let typed = Some(measure.clone());
        let (text, measure) = (measure.to_string(), measure.remedy.word().into());
        if let Some(rule) = self.active_rule(name) {
            (rule.text, rule.measure, rule.typed) = (text, measure, typed);
            return;
        }
        if self.rules.len() >= MAX_RULES {
            self.rules.remove(self.rules.iter().position(|rule| !rule.is_active).unwrap_or(0));
        }
        let name = name.clone();
        self.rules.push(LoggedRule {
            name,
            measure,
            text,
            packets: 0.0,
            bytes: 0.0,
            is_active: true,
            typed,
        });
    }

    /// Describes the attack in one line, for the log and the webhook.
    pub fn headline(&self, news: News) -> String {
        let Self { id, interface, peak_packets, volume, .. } = self;
        let size =
            format!("{peak_packets:.0} packets and {:.1} Mbit a second", self.peak_bits / 1e6);
        let evidence = self.evidence.iter().map(|evidence| evidence.word()).join(", ");
        let size = match &*self.destination {
            "" => size,
            _ => format!("{size} at {} (evidence: {evidence})", self.victim()),
        };
        match news {
            News::Started => return format!("attack {id} on {interface} has started: {size}"),
            News::Changed => {
                let vectors = self.vectors().into_iter().join(", ");
                let vectors = if vectors.is_empty() { vectors } else { format!("; {vectors}") };
                return format!("attack {id} on {interface} has changed: up to {size}{vectors}");
            }
            News::Ended => {}
        }
        let seconds = self.started_at.until(self.last_seen_at).as_secs();
        let verb = if self.is_enforced { "were" } else { "would have been" };
        format!(
            "attack {id} on {interface} has ended after {seconds} s: up to {size}; {:.0} of {:.0} \
             packets {verb} dropped",
            volume.dropped_packets,
            volume.packets()
        )
    }
}

impl From<&Attack> for v1::Attack {
    fn from(attack: &Attack) -> Self {
        let text = |rule: &LoggedRule, of: fn(&Measure) -> String| {
            rule.typed.as_ref().map(of).unwrap_or_default()
        };
        let rule = |rule: &LoggedRule| v1::AttackRule {
            vector: text(rule, |measure| measure.vector.to_string()),
            evidence: text(rule, |measure| measure.evidence.word().into()),
            reason: text(rule, |measure| measure.reason().into()),
            name: rule.name.to_string(),
            measure: rule.measure.clone(),
            rule: rule.text.clone(),
            packets: rule.packets as u64,
            bytes: rule.bytes as u64,
            active: rule.is_active,
        };
        Self {
            id: attack.id,
            interface: attack.interface.to_string(),
            started_at: attack.started_at.to_string(),
            ended_at: attack.is_over.then(|| attack.last_seen_at.to_string()),
            enforced: attack.is_enforced,
            peak_packets_per_second: attack.peak_packets as u64,
            peak_bits_per_second: attack.peak_bits as u64,
            volume: Some(crate::report::volume(attack.volume)),
            rules: attack.rules.iter().map(rule).collect(),
            note: attack.note.clone(),
            network: attack.network.as_ref().map(Name::to_string).unwrap_or_default(),
            packets_per_second: attack.rate.packets() as u64,
            bits_per_second: 8 * attack.rate.bytes() as u64,
            destination: attack.destination.clone(),
            evidence: attack.evidence.iter().map(|evidence| evidence.word().into()).collect(),
        }
    }
}
