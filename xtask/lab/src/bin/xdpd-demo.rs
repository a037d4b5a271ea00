//! Shows a service that drowns in a flood without the guard, and works with it. It all happens
//! between two namespaces that end with this program.

use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{
    Behavior, CrowdPlan, Flood, GAME_PORT, OVERLOAD_REACTION, UdpService, Victim,
};

const CAPACITY: u32 = 5000;
const FLOOD_RATE: u64 = 25_000;
const TIME: Duration = Duration::from_secs(2);

fn main() {
    let victim = Victim::start("mode = 'enforce'");
    let _service = UdpService::start(GAME_PORT, Behavior::AnswersAtMost(CAPACITY));
    let plan = CrowdPlan::udp(GAME_PORT);
    let (start, crowd) = (Instant::now(), plan.start(&victim.peer));
    println!(
        "players --- eth0 [ xdpd ] game server, each side in a namespace of its own\n\n\
         The server can answer {CAPACITY} requests a second. It has {} regular players, and {} new\n\
         ones come each second. The policy has no rules, only `mode = \"enforce\"` under [guard].\n",
        plan.regulars, plan.newcomers_per_second
    );
    crowd.wait_until_known();
    println!("Before the flood:\n{}\n", crowd.turnout(start..Instant::now()));

    println!(
        "Now {FLOOD_RATE} copies of real requests arrive each second, from forged addresses.\n"
    );
    let flood = Flood::generated(Flood::requests(GAME_PORT));
    victim.during_waves(&[flood.at(FLOOD_RATE)], || {
        sleep(OVERLOAD_REACTION);
        println!("With the guard:\n{}\n\n{}", victim.measure(&crowd, TIME), victim.account());
        println!("$ xdpctl guard set --mode off\n");
        victim.daemon.ctl("guard set --mode off");
        println!("Without the guard:\n{}", victim.measure(&crowd, TIME));
    });
}
