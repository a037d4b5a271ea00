//! Balances the packets that were redirected against what the kernel then did with them.

use xdpd_proto::v1::{Ledger, Stats};

use crate::engine::Snapshot;

/// Each ledger's name, the kinds of redirect target that it covers, and the tracepoints it needs.
const LEDGERS: [(&str, &[&str], &[&str]); 3] = [
    ("cpu", &["cpu"], &["xdp_cpumap_enqueue", "xdp_redirect_err"]),
    ("forward", &["forward", "route"], &["xdp_devmap_xmit", "xdp_redirect_err"]),
    ("xsk", &["xsk"], &["xdp_redirect_err"]),
];

pub fn balance(snapshot: &Snapshot, stats: &mut Stats) {
    let mut total = Ledger::default();
    for (target, kinds, tracepoints) in LEDGERS {
        let interfaces = || stats.interfaces.iter();
        let errors = interfaces()
            .flat_map(|interface| &interface.redirect_errors)
            .filter(|error| kinds.contains(&&*error.target));
        let redirects = interfaces().flat_map(|interface| &interface.redirects);
        let redirects = redirects.filter(|(kind, _)| kinds.contains(&kind.as_str()));
        let mut ledger = Ledger {
            redirect: redirects.map(|(_, packets)| packets).sum(),
            redirect_errors: errors.map(|error| error.packets).sum(),
            ..Ledger::default()
        };
        match target {
            "cpu" => {
                ledger.cpumap_enqueued = stats.cpu_pairs.iter().map(|pair| pair.enqueued).sum();
                ledger.cpumap_dropped = stats.cpu_pairs.iter().map(|pair| pair.dropped).sum();
            }
            "forward" => {
                ledger.devmap_sent = stats.transmits.iter().map(|pair| pair.sent).sum();
                ledger.devmap_dropped = stats.transmits.iter().map(|pair| pair.dropped).sum();
                ledger.unconfirmed = interfaces().map(|interface| interface.unconfirmed).sum();
                let inexact = interfaces().filter(|interface| !interface.inexact.is_empty());
                ledger.inexact.extend(
                    inexact.map(|interface| format!("{}: {}", interface.name, interface.inexact)),
                );
            }
            _ => ledger.xsk = interfaces().map(|interface| interface.xsk).sum(),
        }
        for name in tracepoints {
            if let Some(Some(_)) = snapshot.view.tracepoints.get(name) {
                ledger.inexact.push(format!("the tracepoint {name} is not attached"));
            }
        }
        close(&mut ledger);
        for (sum, part) in columns(&mut total).into_iter().zip(columns(&mut ledger)) {
            *sum += *part;
        }
        total.inexact.extend(ledger.inexact.iter().cloned());
        stats.target_ledgers.insert(target.into(), ledger);
    }
    total.inexact.sort();
    total.inexact.dedup();
    close(&mut total);
    stats.ledger = Some(total);
}

/// Returns the count of redirects, and then the counts of where they ended up.
fn columns(ledger: &mut Ledger) -> [&mut u64; 8] {
    [
        &mut ledger.redirect,
        &mut ledger.cpumap_enqueued,
        &mut ledger.cpumap_dropped,
        &mut ledger.devmap_sent,
        &mut ledger.devmap_dropped,
        &mut ledger.xsk,
        &mut ledger.unconfirmed,
        &mut ledger.redirect_errors,
    ]
}

fn close(ledger: &mut Ledger) {
    let [redirect, fates @ ..] = columns(ledger).map(|count| *count);
    ledger.difference = redirect.wrapping_sub(fates.iter().sum()) as i64;
    ledger.balanced = ledger.difference == 0;
}
