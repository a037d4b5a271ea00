//! A host that runs xdpd, with a router that stands for the Internet.

use std::ops::Deref;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use xdpd_lab::{Namespace, Peer, run};

use super::flood::FORGED_SOURCES;
use crate::connections::network::sysctl;
use crate::support::testbed::Testbed;

/// The host's address on eth0.
pub const HOST: [u8; 4] = [198, 18, 0, 1];
/// The default of `guard.threshold` in bits.
pub const THRESHOLD_MBIT: f64 = 100.0;
/// For real programs that cannot reach the default threshold.
pub const LOW_THRESHOLD: &str = "threshold = '200/s'\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guard {
    Off,
    Enforce,
}

pub const OFF_THEN_ON: [Guard; 2] = [Guard::Off, Guard::Enforce];

pub struct Site {
    bed: Testbed,
    pub guard: Guard,
}

impl Deref for Site {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.bed
    }
}

impl Site {
    /// Enters a new lab. `settings` continues the config's `[guard]` section, and rules may follow.
    ///
    /// Clients in the router's namespace may use any address in 10.0.0.0/8 or 2000::/3. Answers to
    /// forged addresses vanish there.
    pub fn start(guard: Guard, settings: &str) -> Self {
        let mode = if guard == Guard::Off { "off" } else { "enforce" };
        let config = format!("[interfaces.eth0]\n[guard]\nmode = '{mode}'\n{settings}");
        let site = Self { bed: Testbed::confined(1, &config), guard };
        run("ip route add default via 198.18.0.2");
        site.internet().inside(|| {
            sysctl("ipv4/ip_forward", "1");
            run("ip route add local 10.0.0.0/8 dev lo");
            run(&format!("ip route add blackhole {FORGED_SOURCES}"));
        });
        site
    }

    pub fn enable_ipv6(&self) {
        self.peers[0].enable_ipv6();
        run(&format!("ip route add default via {}", self.peers[0].address6(2)));
        self.internet().inside(|| {
            sysctl("ipv6/ip_nonlocal_bind", "1");
            // This is in the main table, so that the more specific route to the host wins.
            run("ip route add local 2000::/3 dev lo table main");
        });
    }

    /// The router's namespace.
    pub fn internet(&self) -> &Namespace {
        &self.peers[0].namespace
    }

    /// Creates the machine 198.18.N.2, whose default route leads through `router`.
    pub fn machine_behind(&self, router: &Namespace, number: u8) -> Peer {
        let machine = router.inside(|| self.lab.peer(number));
        machine.namespace.run(&format!("ip route add default via {}", machine.address(1)));
        machine
    }

    fn attacks(&self) -> Vec<Value> {
        self.json("guard log")["attacks"].as_array().unwrap().clone()
    }

    /// Checks that xdpd has dropped nothing, challenged nobody and logged no attack.
    #[track_caller]
    pub fn assert_untouched(&self) {
        // Give the guard time to judge the last of the traffic.
        thread::sleep(Duration::from_millis(500));
        let metrics = self.metrics();
        assert_eq!(metrics.sum("dropped_packets_total"), 0, "packets were dropped");
        assert_eq!(metrics.sum("challenges_sent_total"), 0, "clients were challenged");
        assert!(self.attacks().is_empty(), "an attack was logged");
    }

    /// Checks that the log has an attack on `destination` with this evidence.
    #[track_caller]
    pub fn assert_attack(&self, destination: &str, evidence: &str) {
        let is_expected = |attack: &Value| {
            let named = attack["destination"].as_str().unwrap_or_default();
            named.trim_end_matches("/32") == destination
                && attack["evidence"].as_array().is_some_and(|all| all.contains(&evidence.into()))
        };
        assert!(
            self.attacks().iter().any(is_expected),
            "no attack on {destination} has the evidence `{evidence}`"
        );
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("This run had the guard at {:?}.", self.guard);
            for command in ["guard status", "guard log"] {
                let ran = self.try_ctl(command);
                eprintln!("xdpctl {command}:\n{}{}", ran.stdout, ran.stderr);
            }
        }
    }
}
