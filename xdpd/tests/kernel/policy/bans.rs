//! Rate limits that ban the sources that exceed them.

use std::net::Ipv4Addr;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, eventually, scaled};

use crate::support::probe::is_member;
use crate::support::testbed::Testbed;

fn config(rate: &str, ban: &str) -> String {
    format!(
        "interfaces.eth0 = {{}}\nsets.block.exclude = ['10.9.0.0/16']
        [[rules]]\nname = 'ssh'\ndport = 9\nlimit = {{ rate = '{rate}', per = 'src', ban = '{ban}' }}\naction = 'pass'"
    )
}

fn admitted(bed: &Testbed, source: &str, count: usize) -> usize {
    let (program, frame) = (bed.program("eth0"), Packet::default().from(source).bytes());
    (0..count).filter(|_| program.verdict(&frame) == Program::PASS).count()
}

fn wait_for_ban(bed: &Testbed, source: &str) {
    eventually("it is banned", || is_member(bed, "block", source));
}

#[test]
fn a_source_that_goes_over_is_banned_unless_it_is_excluded() {
    let mut bed = Testbed::new(1, &config("6/10min", "1h"));
    assert_eq!(admitted(&bed, "10.9.0.1", 9), 6);
    assert_eq!(admitted(&bed, "10.0.0.2", 6), 6);
    // A change that is awaiting confirmation does not delay a ban, and its rollback does not undo
    // the ban.
    bed.ctl("rule add other --dport 1 --action drop --confirm 1h");
    for source in ["10.0.0.1", "2001:db8:5::1"] {
        assert_eq!(admitted(&bed, source, 7), 6);
        wait_for_ban(&bed, source);
    }
    bed.ctl("rollback");
    bed.expect("rule_limited_packets_total rule=ssh", 5);
    assert_eq!(bed.json("rule list")["rules"][0]["limited_packets"], 5);
    eventually("the bans are logged", || bed.log().contains("2001:db8:5::/64"));

    bed.daemon.kill();
    bed.daemon.resume();
    let entries = bed.json("set list block")["entries"].clone();
    let held = entries
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| (entry["prefix"].clone(), entry["holder"].clone()));
    assert!(
        held.eq(["10.0.0.1", "2001:db8:5::/64"].map(|prefix| (prefix.into(), "limit:ssh".into()))),
        "{entries}"
    );
    assert!(!bed.passes(&Packet { dport: 80, ..Packet::default().from("2001:db8:5::2") }));
    bed.ctl("unblock 10.0.0.1");
    assert_eq!(admitted(&bed, "10.0.0.1", 7), 6);
    wait_for_ban(&bed, "10.0.0.1");
    bed.expect("rule_limited_packets_total rule=ssh", 6);
}

#[test]
fn a_ban_ends_with_a_full_bucket() {
    let bed = Testbed::new(1, &config("3/h", scaled("1s", "5s")));
    assert_eq!(admitted(&bed, "10.0.0.1", 4), 3);
    wait_for_ban(&bed, "10.0.0.1");
    eventually("the ban ends", || !is_member(&bed, "block", "10.0.0.1"));
    assert_eq!(admitted(&bed, "10.0.0.1", 4), 3);
}

#[test]
fn forged_sources_are_banned_no_faster_than_the_bound() {
    let bed = Testbed::new(1, &config("1/h", "1h"));
    let from = |number: u32| {
        Packet { src: Ipv4Addr::from(100 << 24 | number).into(), ..Packet::default() }.bytes()
    };
    let (start, count) = (std::time::Instant::now(), scaled(100_000, 5000));
    bed.wire().send((0..count).flat_map(|number| [from(number), from(number)]));
    let most = 1020 + start.elapsed().as_millis() as u64;
    eventually("the bans are logged", || bed.log().contains("has banned"));
    let bans = bed.metrics().sum("set_entries set=block");
    assert!((500..=most).contains(&bans), "{bans} of {most}");
    assert!(bed.log().lines().count() < 30, "{}", bed.log());
}

#[test]
fn a_source_is_banned_even_while_a_flood_has_used_up_the_total() {
    let limits = "[{ rate = '2/h', per = 'src', ban = '1h' }, { rate = '1/h', burst = 2 }]";
    let rule = format!("[[rules]]\nname = 'ssh'\nlimit = {limits}\naction = 'pass'");
    let bed = Testbed::new(1, &format!("[interfaces.eth0]\n{rule}"));
    assert_eq!(admitted(&bed, "10.0.0.1", 2), 2);
    let program = bed.program("eth0");
    let [flood, over] =
        ["10.0.0.2", "10.0.0.1"].map(|source| Packet::default().from(source).bytes());
    program.run(&flood, 1000);
    program.verdict(&over);
    wait_for_ban(&bed, "10.0.0.1");
}
