use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::{Color, Modifier};
use xdpd_proto::v1::*;

use super::feed::Update;
use super::lines::describe;
use super::rates::Rates;
use super::screen::Screen;
use crate::words::abbreviate;

/// A large host, on which every counter grows steadily. One queue of many overflows.
fn reading(seconds: u64) -> Stats {
    let count = seconds * 1000;
    let interface = |number| InterfaceStats {
        name: format!("enp{number}s0f0np0"),
        packets: [("redirect".into(), count)].into(),
        bytes: [("redirect".into(), count * 100)].into(),
        drops: [("rule".into(), count)].into(),
        redirect_errors: vec![ErrorStats {
            target: "forward".into(),
            errno: "ENETDOWN".into(),
            packets: count,
        }],
        ..Default::default()
    };
    let pair = |cpu| CpuPairStats {
        from_cpu: cpu,
        to_cpu: 63,
        enqueued: count * 3,
        dropped: if cpu == 40 { count } else { 0 },
        bulks: count / 2,
        ..Default::default()
    };
    let rule = |n| RuleStats {
        name: format!("rule-{n}"),
        packets: count * n,
        bytes: 0,
        limited_packets: 0,
    };
    let address = "2001:db8:1111:2222:3333:4444:5555:6666".into();
    let (interface_name, egress) = ("eth0".into(), "eth\x1b[2J".into());
    Stats {
        time_ms: seconds as i64 * 1000,
        interfaces: (0..8).map(interface).collect(),
        cpu_pairs: (0..63).map(pair).collect(),
        threads: vec![ThreadStats { cpu: 63, processed: count, ..Default::default() }],
        transmits: vec![TransmitStats {
            interface: interface_name,
            egress,
            sent: count,
            ..Default::default()
        }],
        rules: (0..100).map(rule).collect(),
        ledger: Some(Ledger { redirect: count * 8, cpumap_dropped: count, ..Default::default() }),
        dropped_sources: vec![DroppedSource { address, packets: 500 }],
        ..Default::default()
    }
}

fn rates() -> Rates {
    Rates::between(&reading(1), &reading(3)).unwrap()
}

fn screen(has_color: bool) -> Screen {
    let mut screen = Screen::new(has_color);
    screen.update(Update::Rates(rates().into()));
    screen
}

fn draw(screen: &Screen, width: u16, height: u16) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap().buffer.clone()
}

/// Returns the screen's text, with each run of spaces as one.
fn words(buffer: &Buffer) -> String {
    let text: String = buffer.content.iter().map(|cell| cell.symbol()).collect();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_large_host_fits_80_by_24_with_the_worst_rows_showing() {
    let text = words(&draw(&screen(true), 80, 24));
    for expected in [
        "LOSS AFTER REDIRECT: 1.00k pkt/s, 12.5% of redirects",
        "enp0s0f0np0 redirect 1.00k 800k",
        "rule-99 99.0k 297k",
        "2001:db8:1111:2222:3333:4444:5555:6666 250",
        "! 40->63 3.00k 1.00k 8.0",
        "4 CPU QUEUE +60",
        "eth0->eth\\u{1b}[2J",
        "ENETDOWN 1.00k 3.00k the egress device is down",
    ] {
        assert!(text.contains(expected), "no {expected:?} in {text}");
    }
}

#[test]
fn any_size_can_be_drawn() {
    let screen = screen(true);
    for width in [0, 1, 9, 40, 75, 76, 300] {
        for height in [0, 1, 2, 3, 10, 24, 100] {
            let text = words(&draw(&screen, width, height));
            assert!(width < 40 || height < 2 || text.contains("LOSS"), "{width}x{height}");
        }
    }
}

#[test]
fn without_color_loss_still_stands_out() {
    let buffer = draw(&screen(false), 80, 24);
    assert!(buffer.content.iter().all(|cell| cell.fg == Color::Reset && cell.bg == Color::Reset));
    assert!(buffer[(0, 1)].modifier.contains(Modifier::REVERSED));
}

#[test]
fn zooming_gives_one_table_the_screen() {
    let mut screen = screen(true);
    screen.press(KeyCode::Char('2'));
    let text = words(&draw(&screen, 80, 24));
    assert!(text.contains("rule-79 ") && !text.contains("INTERFACE"), "{text}");
}

#[test]
fn plain_lines_have_whole_numbers() {
    let text = describe(&rates());
    for expected in [
        "1970-01-01T00:00:03.000Z total pps=8000 bps=6400000 redirects=8000 lost=1000\n",
        " queue=40->63 pps=3000 lost=1000 bulk=8.0\n",
        " errno=ENETDOWN pps=1000 total=3000 meaning=\"the egress device is down\"\n",
    ] {
        assert!(text.contains(expected), "no {expected:?} in {text}");
    }
}

#[test]
fn a_new_ledger_or_a_clock_set_back_makes_no_spike() {
    let restarted = Stats { time_ms: 10_000, ..reading(1) };
    assert_eq!(Rates::between(&reading(9), &restarted).unwrap().packets, 0.0);
    assert!(Rates::between(&reading(9), &reading(8)).is_none());
}

#[test]
fn amounts_take_five_characters_at_most() {
    let amounts = [0.0, 0.2, 999.4, 999.5, 9_996.0, 99_960.0, 999_600.0, u64::MAX as f64];
    let expected = ["0", "1", "999", "1.00k", "10.0k", "100k", "1.00M", "18.4E"];
    assert_eq!(amounts.map(abbreviate), expected);
}

#[test]
fn victims_come_before_forged_sources_on_a_small_screen() {
    let attack = |number: u64| Attack {
        id: number,
        interface: "wan0".into(),
        destination: format!("203.0.113.{number}"),
        network: "games".into(),
        packets_per_second: 1000 * number,
        ..Default::default()
    };
    let now = Stats { attacks: (1..=200).map(attack).collect(), ..reading(3) };
    let mut screen = Screen::new(false);
    screen.update(Update::Rates(Rates::between(&reading(1), &now).unwrap().into()));
    let text = words(&draw(&screen, 80, 24));
    let position = |part: &str| text.find(part).unwrap_or_else(|| panic!("no {part} in {text}"));
    assert!(position("on 203.0.113.200:") < position("v VICTIM"));
    assert!(position("203.0.113.196 games 196k") < position("DROPPED SOURCE"));
}

#[test]
fn an_attack_leads_and_an_empty_table_gets_no_room() {
    let volume = Some(Volume { passed_packets: 6000, ..Default::default() });
    let breakdown = Breakdown {
        field: "sport".into(),
        rows: vec![BreakdownRow { value: "123".into(), volume }],
    };
    let traffic =
        Some(TrafficReport { seconds: 2.0, breakdowns: vec![breakdown], ..Default::default() });
    let attack = Attack {
        interface: "eth0".into(),
        enforced: true,
        peak_packets_per_second: 3000,
        ..Default::default()
    };
    let idle = |seconds| Stats {
        time_ms: reading(seconds).time_ms,
        rules: reading(seconds).rules[..2].into(),
        ..Default::default()
    };
    let text = |now: Stats| {
        let mut screen = Screen::new(false);
        screen.update(Update::Rates(Rates::between(&idle(1), &now).unwrap().into()));
        words(&draw(&screen, 80, 24))
    };
    let (calm, attacked) =
        (text(idle(3)), text(Stats { attacks: vec![attack], traffic, ..idle(3) }));
    assert!(
        calm.contains("No attack found. 2 RULE")
            && !calm.contains("SOURCE")
            && !calm.contains("redirect"),
        "{calm}"
    );
    assert!(
        attacked.contains(
            "quitATTACK? on eth0: up to 3.00k pkt/s, 0 rules in force. Run xdpctl guard status."
        ) && attacked.contains("sport 123 3.00k"),
        "{attacked}"
    );
}
