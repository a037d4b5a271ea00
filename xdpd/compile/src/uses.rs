//! Works out which parts of the program an interface needs.

use xdpd_abi::fields::Field;
use xdpd_abi::settings::Uses;
use xdpd_abi::tables::{ActionKind, Target};
use xdpd_policy::{Interface, Usage};

use crate::actions::Actions;

/// `of_rules` has the feature flags for the rules' tables, which all interfaces share.
pub fn of(interface: &Interface, usage: &Usage<'_>, actions: &Actions<'_>, of_rules: Uses) -> Uses {
    let any_target = |wanted: fn(&Target) -> bool| {
        let mut targets = usage.actions.iter().filter_map(|action| actions.targets.get(action));
        u32::from(targets.any(|(target, _)| wanted(target)))
    };
    let redirects = usage.options.mark
        || usage.actions.iter().any(|action| action.diverts() && action.admits());
    let is_used = |kind| {
        redirects && usage.actions.iter().any(|action| action.kind() == kind && action.admits())
    };
    let mut of_rules = if usage.has_rules { of_rules } else { Uses::default() };
    of_rules.fields[Field::State as usize] = usage.matches_state.into();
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
        ..of_rules
    }
}
