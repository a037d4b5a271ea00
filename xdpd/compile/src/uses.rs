//! Works out which parts of the program an interface needs.

use xdpd_abi::fields::Field;
use xdpd_abi::settings::Uses;
use xdpd_abi::tables::{ActionKind, Target};
use xdpd_policy::{Interface, Usage};

use crate::actions::Actions;

/// `of_rules` has the feature flags for the rules' tables, which all interfaces share.
pub fn of(
    interface: &Interface,
    usage: &Usage<'_>,
    actions: &Actions<'_>,
    mut of_rules: Uses,
) -> Uses {
    let any_target = |wanted: fn(&Target) -> bool| {
        let mut targets = usage.actions.iter().filter_map(|action| actions.targets.get(action));
        u32::from(targets.any(|(target, _)| wanted(target)))
    };
    let redirects = usage.options.mark
        || usage.actions.iter().any(|action| action.diverts() && action.admits());
    let is_used = |kind| {
        redirects && usage.actions.iter().any(|action| action.kind() == kind && action.admits())
    };
    of_rules.fields[Field::State as usize] = usage.tracks_flows().into();
    of_rules.fields[Field::Payload as usize] = usage.matches_payload.into();
    Uses {
        block: interface.blocks().into(),
        limits: usage.limits as u32,
        address_limits: usage.address_limits.into(),
        destination_limits: usage.destination_limits.into(),
        redirects: redirects.into(),
        actions: ActionKind::ALL.map(|kind| is_used(kind).into()),
        marks: usage.options.mark.into(),
        broadcast: any_target(|target| target.balance == Target::BROADCAST),
        rewrites: any_target(|target| target.rewrite != 0),
        hashing: any_target(Target::is_hashed),
        tunnels: any_target(|target| target.tunnel_ports != 0),
        adaptive: any_target(|target| target.balance == Target::ADAPTIVE),
        round_robin: any_target(|target| target.balance == Target::ROUND_ROBIN),
        queues: any_target(|target| target.admission != 0),
        inspection: (usage.has_inspected_rules || usage.rejects()).into(),
        listening: usage.matches_listening.into(),
        exceptions: usage.has_exceptions.into(),
        logs: usage.options.log.into(),
        bans: usage.bans.into(),
        rejects: usage.rejects().into(),
        syncookies: usage.sends_cookies().into(),
        sources: usage.learns_sources.into(),
        challenges: usage.challenges.into(),
        sheds: usage.sheds.into(),
        notes_forwards: usage.notes_forwards.into(),
        hands_on: (usage.notes_forwards || is_used(ActionKind::Program)).into(),
        ..of_rules
    }
}

/// The match fields that have a table and that the guard's rules may use.
const GUARD_FIELDS: [Field; 10] = {
    use Field::*;
    [Src, Dst, Proto, Length, Fragment, Sport, Dport, TcpFlags, TcpWindow, IcmpType]
};

/// Adds the tables that the guard's rules may need.
pub fn with_guard_tables(mut of_rules: Uses) -> Uses {
    for field in GUARD_FIELDS {
        of_rules.fields[field as usize] = 1;
        of_rules.tries[field as usize] = [field.side().is_some().into(); 2];
        of_rules.rare_fields |= u32::from(field.is_rare());
    }
    Uses { idle_fields: 1, range_windows: 1, ..of_rules }
}

/// Adds all that the guard's rules may need. Loading programs takes most of a second, so all of the
/// guard's rules share one set of features, whose programs are loaded before an attack begins.
pub fn with_guard_features(uses: Uses) -> Uses {
    let mut uses = with_guard_tables(uses);
    uses.fields[Field::Payload as usize] = 1;
    Uses {
        limits: uses.limits.max(1),
        inspection: 1,
        listening: 1,
        exceptions: 1,
        syncookies: 1,
        challenges: 1,
        sheds: 1,
        ..uses
    }
}
