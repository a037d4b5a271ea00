//! Shows a flood being found and stopped, between two namespaces that end with this program.

use std::time::{Duration, Instant};

use xdpd_lab::attack::{Flood, TCP_PORT, UDP_PORT, Victim};

const TIMEOUT: Duration = Duration::from_secs(30);

fn main() {
    let mut victim = Victim::start("mode = 'enforce'");
    let show = |line: &str| println!("$ xdpctl {line}\n{}", victim.daemon.ctl(line).stdout);
    println!("peer --- eth0 [ xdpd ] host, each in a namespace of its own\n");
    println!(
        "The peer uses the host's TCP port {TCP_PORT} and UDP port {UDP_PORT}, and the host downloads and"
    );
    println!("looks up names. The policy has no rules, only `mode = \"enforce\"` under [guard].\n");
    victim.learn();
    show("guard status");

    println!(
        "Now {} forged packets a second arrive: SYNs, ACKs, pings, reflections and garbage.\n",
        victim.rate
    );
    let (flood, start) = (Flood::named("Five of these at once"), Instant::now());
    victim.during(&flood, || {
        let delay = victim.until_stopped(TIMEOUT).expect("the flood was not stopped") - start;
        let residue = 100.0 * victim.residue(Duration::from_secs(2));
        println!(
            "It was stopped after {:.1} s. {residue:.1}% of it still reaches the stack.\n",
            delay.as_secs_f64()
        );
        show("guard log");
    });
    victim.clients.stop();
    let tally = victim.clients.tally(start);
    println!(
        "Since the flood began, {} of {} real requests have succeeded.",
        tally.done - tally.failed.len(),
        tally.done
    );
}
