//! Runs seeded mixes of services, clients and floods in simulated time, with and without the guard.
//!
//! The guard and the memory of sources are the real code. The threshold is a twentieth of the
//! default, which keeps the run short and gives the guard fewer samples than it really has.

mod datapath;
mod floods;
mod many_sources;
mod mix;
mod world;

use std::thread;

use datapath::Memory;
use mix::{Mix, Request};
use world::{Fate, Run};

const MIXES: u64 = 1200;
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
/// In packets a second.
const THRESHOLD: u64 = 1000;
const HOLD: u64 = 2 * SECOND;

/// The mixes in which the guard is known to fall short. docs/guard.md lists these cases.
const SHORTFALLS: [u64; 9] = [
    234, 685, 1097, // A slow service's strangers outrun the budget for second tries.
    427,  // A new kind of client fits a drop, until the trickle shows that it is answered.
    389,
    917, // A service behind NAT has not answered its clients since the guard was turned on.
    693, // A real heavy sender gets only its share beside junk, at a service that is silent.
    390, 488, // The limit of a service that is nearly full in calm times rises slowly.
];

/// Returns what is wrong with the guard's run of a mix.
fn check(mix: &Mix, memory: &Memory) -> Result<(), String> {
    let (without, with) = (Run::of(mix, None), Run::of(mix, Some(memory)));
    let is_overloaded = |request: &Request| without.lost[request.service] > 0;
    let fates = || {
        let all = mix.requests.iter().zip(without.fates.iter().zip(&with.fates));
        all.filter(|(request, _)| !mix.looks_ignored(request.service))
    };
    let has_excuse = |request| is_overloaded(request) || mix.looks_ignored(request.service);
    if mix.floods.is_empty() && !mix.requests.iter().any(has_excuse) && with.attacks > 0 {
        return Err("an attack was logged without a flood".into());
    }
    for (request, (before, after)) in fates().filter(|(request, _)| !is_overloaded(request)) {
        check_request(mix, request, before, after)?;
    }
    for service in (0..mix.services.len()).filter(|&service| without.lost[service] > 0) {
        // A challenge costs a stranger that tries only once its request, and behind NAT what a
        // service loses may pass for junk. Beside a botnet, a late client gets only its share.
        let is_owed = |request: &Request| {
            let crowd = &mix.crowds[usize::from(request.kind)];
            let is_late = crowd.time.start > 0;
            let has_one_try = request.tries == 1 && (is_late || crowd.addresses.is_none());
            let may_challenge = mix.may_challenge(request) || !mix.services[service].has_socket;
            !(has_one_try && may_challenge || is_late && mix.has_botnet(service))
        };
        let own = || fates().filter(|(request, _)| request.service == service && is_owed(request));
        let served = |kind: Option<u8>| {
            let of_kind = own().filter(|(request, _)| kind.is_none_or(|kind| request.kind == kind));
            of_kind.fold((0, 0), |(old, new), (_, (before, after))| {
                (
                    old + u64::from(before.served_at_try.is_some()),
                    new + u64::from(after.served_at_try.is_some()),
                )
            })
        };
        let (before, after) = served(None);
        // The search for the service's capacity costs a little of it.
        if (after as f64) < 0.9 * before as f64 - 10.0 {
            return Err(format!("service {service} served {after} requests in place of {before}"));
        }
        if let Some(kind) = (0..mix.kinds).find(|&kind| matches!(served(Some(kind)), (50.., 0))) {
            return Err(format!("clients of kind {kind} were shut out"));
        }
    }
    // A flood that changes may get past a narrow measure once, until that is widened.
    let changing = mix.floods.iter().filter(|flood| flood.changes);
    let in_one_reaction: u64 = changing.map(|flood| flood.per_second * 4 / 10).sum();
    if mix.has_stoppable_floods()
        && without.lost.iter().all(|&lost| lost == 0)
        && with.leaked > with.flooded / 20 + in_one_reaction
    {
        return Err(format!("{} of {} packets of the flood passed", with.leaked, with.flooded));
    }
    let may_linger = without.lost_at.is_some_and(|time| time + HOLD + 2 * SECOND > mix.length)
        || (0..mix.services.len()).any(|service| mix.looks_ignored(service));
    match with.measures_left {
        1.. if !may_linger => {
            Err(format!("{} measures have outlasted the hold", with.measures_left))
        }
        _ => Ok(()),
    }
}

/// While a service copes, a request may lose only its first try, and only if it is a stranger's
/// at a service that is flooded or has been idle. A flood that sends everything twice may cost two.
fn check_request(mix: &Mix, request: &Request, before: &Fate, after: &Fate) -> Result<(), String> {
    let Some(needed) = before.served_at_try else { return Ok(()) };
    let may_lose_one = !after.was_known && mix.may_challenge(request);
    if may_lose_one && (mix.meets_restart(request) || mix.is_over_budget(request.service)) {
        return Ok(());
    }
    let allowed = needed + u8::from(may_lose_one) * (1 + u8::from(mix.has_twins(request.service)));
    match after.served_at_try {
        Some(tries) if tries <= allowed => Ok(()),
        None if allowed >= request.tries => Ok(()),
        _ => Err(format!(
            "{request:?} was served at try {needed} without the guard, but now {after:?}"
        )),
    }
}

fn check_seed(seed: u64, mix: &Mix, memory: &Memory) -> Result<(), String> {
    match (check(mix, memory), SHORTFALLS.contains(&seed)) {
        (Ok(()), false) | (Err(_), true) => Ok(()),
        (Ok(()), true) => Err(format!("seed {seed} passes now; take it out of SHORTFALLS")),
        (Err(why), false) => Err(format!("seed {seed}: {why}")),
    }
}

#[test]
fn the_guard_never_makes_things_worse() {
    let run = |first: u64| {
        let memory = Memory::new();
        let seeds = (first..MIXES).step_by(2).map(|seed| (seed, Mix::generate(seed)));
        let checked = seeds.map(|(seed, mix)| (mix.length, check_seed(seed, &mix, &memory)));
        checked.collect::<Vec<_>>()
    };
    let halves = thread::scope(|scope| {
        [0, 1].map(|first| scope.spawn(move || run(first))).map(|half| half.join().unwrap())
    });
    let (lengths, results): (Vec<_>, Vec<_>) = halves.into_iter().flatten().unzip();
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    assert!(failures.is_empty(), "{} mixes fail:\n{}", failures.len(), failures.join("\n"));
    assert!(lengths.iter().sum::<u64>() > 3 * 3600 * SECOND);
}

/// `SEED=7 cargo test -p xdpd-guard one_mix -- --ignored --nocapture` shows what happens in a mix.
#[test]
#[ignore = "a tool for looking into a failure"]
fn one_mix() {
    let mix = Mix::generate(std::env::var("SEED").unwrap().parse().unwrap());
    println!("{:?}\n{:?}\n{:#?}\n{:#?}", mix.host, mix.services, mix.crowds, mix.floods);
    Run::of(&mix, Some(&Memory::new())).diary.iter().for_each(|line| println!("{line}"));
    check(&mix, &Memory::new()).unwrap();
}
