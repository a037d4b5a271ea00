use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;
use xdpd_abi::context::{Address, Packet};
use xdpd_abi::fields::{NO_BYTE, NO_SHORT};
use xdpd_abi::inspection::State;
use xdpd_lists::{Family, Prefix};

use crate::criteria::aggregated;
use crate::*;

fn prefix(text: &str) -> Prefix {
    text.parse::<xdpd_lists::Block>().unwrap().prefixes().next().unwrap()
}

/// Few enough bits vary that prefixes often nest, touch and repeat.
fn any_prefix() -> impl Strategy<Value = Prefix> {
    (any::<bool>(), any::<u128>(), 0..=128u8, any::<bool>()).prop_map(
        |(v4, bits, length, is_host)| {
            let family = if v4 { Family::V4 } else { Family::V6 };
            let length = if is_host { 128 } else { length % (family.width() + 1) };
            Prefix::from_bits(family, bits & 0x8100_2103_0000_4001_8000_0000_0010_0103, length)
        },
    )
}

fn rules(bodies: &[&str]) -> Vec<Arc<Rule>> {
    let rule =
        |(number, body)| toml::from_str(&format!("name = 'r{number}'\naction = 'pass'\n{body}"));
    bodies.iter().enumerate().map(|numbered| rule(numbered).unwrap()).collect()
}

#[test]
fn a_rule_is_hidden_only_if_every_packet_of_it_is() {
    for (earlier, later, is_hidden) in [
        ("", "dport = 1", true),
        ("dport = ['1-5', '6-9']", "dport = '4-7'\nproto = 'tcp'", true),
        ("dport = ['1-5', '7-9']", "dport = '4-7'", false),
        ("src = ['10.0.0.0/9', '10.128.0.0/9']", "src = '10.0.0.0/8'", true),
        ("src = '0.0.0.0/0'", "proto = 'udp'", false),
        ("src = ['0.0.0.0/0', '::/0']", "proto = 'udp'", true),
        ("src = ['0.0.0.0/0', '::/0']", "vlan = 5", false),
        ("proto = 'tcp'", "tcp_flags = 'syn'", true),
        ("tcp_flags = 'syn'", "tcp_flags = 'syn,!ack'", true),
        ("src = '@a'", "src = '@a'\ndport = 1", true),
        ("src = '10.0.0.0/8'", "src = '@a'", false),
        ("interfaces = 'eth0'", "", false),
        ("proto = 'tcp'", "tcp_window = 0", true),
        ("src = ['0.0.0.0/0', '::/0']", "dscp = 46", true),
        ("dport = '!22'", "dport = '23-80'", true),
        ("dport = '!22'", "dport = '22-80'", false),
        ("src = '!10.0.0.0/8'", "src = '2001:db8::1'", true),
        ("src = '!@a'", "src = '192.0.2.1'", false),
        ("src = '!@a'", "src = '!@a'\ndport = 1", true),
        ("state = 'established'", "dport = 22", false),
        ("payload = '0:ff'", "payload = '0:fe'", false),
        ("fragment = true", "fragment = 'later'", true),
        ("dscp = '40-47'", "dscp = [46, 48]", false),
    ] {
        let policy = Policy { rules: rules(&[earlier, later]), ..Policy::default() };
        assert_eq!(
            Comparison::of(&policy).all_hidden().count(),
            usize::from(is_hidden),
            "{earlier} / {later}"
        );
    }
}

#[test]
fn a_rule_is_hidden_under_another_name_of_its_interface() {
    let rules = rules(&["interfaces = 'eth0'", "interfaces = 'enp0s3'"]);
    let aliases = [("enp0s3".parse().unwrap(), "eth0".parse().unwrap())].into();
    let policy = Policy { rules, aliases, ..Policy::default() };
    assert_eq!(Comparison::of(&policy).all_hidden().count(), 1);
}

#[test]
fn a_field_is_refused_where_its_header_cannot_be() {
    for (body, cause) in [
        ("proto = 'udp'\ntcp_window = 1", "tcp_window needs proto tcp"),
        ("icmp_code = 1", "icmp_code needs proto icmp or icmpv6"),
        ("proto = ['icmp', 'tcp']\nicmp_code = 1\ntcp_window = 1", "use two rules"),
        ("icmp_type = 8", "icmp_type needs proto icmp or icmpv6"),
        ("proto = 'icmp'\nicmp_type = 'packet-too-big'", "only icmpv6 has packet-too-big"),
        ("dport = [22, '!0-1023']", "leave nothing"),
        ("src = ['10.1.0.0/16', '!10.0.0.0/8']", "leave nothing"),
        ("src = ['@a', '!@a']", "leave nothing"),
        ("ether_type = 'arp'\nsrc = '192.0.2.66'", "ether_type matches neither"),
        ("ether_type = ['!ipv4', '!ipv6']\ndport = 53", "ether_type matches neither"),
        ("ether_type = 'llc'\nstate = 'none'", "ether_type matches neither"),
        ("ether_type = 'ipv6'\nsrc = '192.0.2.66'", "no IP version in common"),
        ("src = '192.0.2.66'\ndst = '2001:db8::1'", "no IP version in common"),
        ("proto = 'gre'\npayload = '0:00'", "payload needs proto"),
        ("fragment = 'later'\ndport = 53", "a later fragment has no dport"),
        ("proto = 'udp'\nsyncookies = true", "matches TCP's SYN"),
        ("limit = { rate = '1/s', ban = '1h' }", "ban needs per"),
    ] {
        assert!(rules(&[body])[0].validate().unwrap_err().message.contains(cause), "{body}");
    }
}

#[test]
fn fields_that_one_ip_version_can_satisfy_are_accepted() {
    for body in [
        "ether_type = 'arp'\nsrc_mac = '02:00:00:00:00:01'\nvlan = 5",
        "ether_type = ['arp', 'ipv4']\nsrc = '192.0.2.66'",
        "ether_type = 'ipv6'\nsrc = '!192.0.2.66'",
        "src = ['192.0.2.66', '2001:db8::2']\ndst = '2001:db8::1'",
        "src = '@bad'\ndst = '2001:db8::1'",
    ] {
        assert!(rules(&[body])[0].validate().is_ok(), "{body}");
    }
}

#[test]
fn overlapping_spans_of_cpus_are_read_once() {
    let spans = (0..100_000).map(|number| format!("'{}-4095'", 5 + number % 4000));
    let text = format!("cpus = [1, {}]", spans.collect::<Vec<_>>().join(","));
    assert_eq!(toml::from_str::<Pool>(&text).unwrap().cpus.unwrap().to_string(), "1,5-4095");
}

#[test]
fn the_webhooks_host_chooses_its_format_unless_that_is_set() {
    for (keys, format) in [
        ("webhook = 'https://discord.com/api/webhooks/1/x'", "discord"),
        ("webhook = 'https://canary.discord.com/api/webhooks/1/x/slack'", "slack"),
        ("webhook = 'https://hooks.slack.com/services/x'", "slack"),
        ("webhook = 'https://chat.googleapis.com/v1/spaces/x/messages?key=y'", "slack"),
        ("webhook = 'https://ntfy.sh/alerts'", "text"),
        ("webhook = 'https://notdiscord.com/hook'", "json"),
        ("webhook = 'https://discord.com/x'\nwebhook_format = 'json'", "json"),
    ] {
        let guard: Guard = toml::from_str(keys).unwrap();
        assert_eq!(guard.webhook_format().unwrap().to_string(), format, "{keys}");
    }
}

#[test]
fn cookies_need_a_rule_for_the_ack_that_brings_one_back() {
    let only_syns = "dport = 80\ntcp_flags = 'syn,!ack'\nsyncookies = true";
    for (default, other, warnings) in [
        ("drop", "state = 'established'", 1),
        ("drop", "dport = 22", 1),
        ("drop", "dport = '1-1023'", 0),
        ("drop", "state = 'listening'", 0),
        ("pass", "state = 'established'", 0),
    ] {
        let interfaces = toml::from_str(&format!("eth0.default = '{default}'")).unwrap();
        let policy = Policy { interfaces, rules: rules(&[only_syns, other]), ..Policy::default() };
        assert_eq!(Comparison::of(&policy).all_stranded_cookies().count(), warnings, "{other}");
    }
}

#[test]
fn a_bad_value_is_refused_with_its_cause() {
    for (body, cause) in [
        ("payload = 'ffff'", "OFFSET:HEX"),
        ("payload = '0:fff'", "two digits for each byte"),
        ("payload = '-1:ff'", "not an offset"),
        ("payload = '0:ffff/0f'", "as long as its bytes"),
        ("payload = '0:ff,!1:ff'", "before a whole value"),
        (&format!("payload = '0:{}'", "ab".repeat(33)), "up to 32 bytes"),
        ("state = 'new'", "established, related, listening"),
        ("state = true", "boolean"),
        ("dport = '!'", "needs a value"),
        ("dport = '!= 22'", "more than !"),
        ("fragment = 'last'", "first, later"),
        ("icmp_type = 'ping'", "echo-request"),
        ("limit = { rate = '1/s', per = 'src', ban = '0s' }", "from a second"),
    ] {
        let refusal = toml::from_str::<Rule>(&format!("name = 'r'\naction = 'pass'\n{body}"));
        assert!(
            refusal.as_ref().is_err_and(|error| error.message().contains(cause)),
            "{refusal:?}"
        );
    }
}

#[test]
fn an_entry_stays_while_anyone_holds_it() {
    let (mut layers, ban) = (Layers::default(), prefix("192.0.2.1"));
    let [brief, long] = ["sshd", "limit:web"].map(|name| name.parse::<Holder>().unwrap());
    let block = layers.sets.get_mut(&Name::block()).unwrap();
    block.held_by_mut(&brief).add(ban, Some(Time::from_millis(4)));
    block.held_by_mut(&long).add(ban, Some(Time::from_millis(9)));
    for (now, holders) in [(3, vec![&long, &brief]), (4, vec![&long]), (9, vec![])] {
        layers.expire(Time::from_millis(now));
        let block = &layers.sets[&Name::block()];
        assert_eq!(block.entries().map(|entry| entry.holder).collect::<Vec<_>>(), holders);
        assert_eq!(block.container(ban).is_some(), !holders.is_empty());
    }
}

#[test]
fn a_replay_carries_edits_over_to_a_copy_in_which_entries_have_expired() {
    let [ended, renewed, lifted, new] =
        ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"].map(prefix);
    let (holder, due) = (Holder::operator(), Some(Time::from_millis(4)));
    let mut before = Set::default();
    for (prefix, expiry) in [(ended, due), (renewed, due), (lifted, None)] {
        before.held_by_mut(holder).add(prefix, expiry);
    }
    let (mut copy, mut after) = (before.clone(), before.clone());
    copy.held_by_mut(holder).expire(Time::from_millis(5), usize::MAX);
    after.held_by_mut(holder).add(renewed, Some(Time::from_millis(9)));
    after.held_by_mut(holder).remove(lifted);
    after.held_by_mut(&"sshd".parse().unwrap()).add(new, None);
    copy.replay(&before, &after);
    let entries: Vec<_> = copy.entries().map(|entry| (entry.prefix, entry.expires_at)).collect();
    assert_eq!(entries, [(renewed, Some(Time::from_millis(9))), (new, None)]);
}

#[test]
fn rates_read_back_as_they_are_written() {
    for (text, written) in [
        ("200/s", "200/s"),
        ("10 /min", "10/min"),
        ("1.5Gbit", "1500mbit"),
        ("8kbit/s", "8kbit"),
        ("3/10m", "3/10min"),
        ("3/60s", "3/1min"),
        ("5/day", "5/1d"),
        ("4/minute", "4/min"),
        ("2/1h30min", "2/90min"),
    ] {
        assert_eq!(text.parse::<Rate>().unwrap().to_string(), written);
    }
    for text in [
        "0/s", "-1/s", "5", "5/0s", "5/500ms", "5/2y", "5/", "5/10", "nanbit", "infbit",
        "1e30gbit", "100mb",
    ] {
        assert!(text.parse::<Rate>().is_err(), "{text}");
    }
}

#[test]
fn aggregation_joins_siblings_and_drops_what_is_inside() {
    let given = [
        "10.0.1.0/24",
        "10.0.0.0/24",
        "10.0.0.7",
        "10.0.2.0/23",
        "10.0.5.0/24",
        "::/1",
        "128.0.0.0/1",
    ];
    let expected = ["10.0.0.0/22", "10.0.5.0/24", "128.0.0.0/1", "::/1"];
    assert_eq!(aggregated(given.map(prefix).into()), expected.map(prefix));
}

#[test]
fn a_match_needs_its_header_even_with_only_negated_values() {
    // TCP from 192.0.2.1, with a data offset of zero, two bytes of payload and Ethernet padding.
    let frame = [&[2; 6][..], &[4; 6], &[0; 42], b"hi!!!!"].concat();
    let tcp = Packet {
        src: Address { high: 0xC000_0201 << 32, low: 0 },
        traits: Packet::IPV4 | Packet::TCP,
        vlan: NO_SHORT,
        proto: Proto::TCP.0,
        transport_offset: 34,
        transport_length: 22,
        ..Packet::default()
    };
    let gre = Packet { traits: Packet::IPV4, proto: 47, sport: NO_SHORT, dport: NO_SHORT, ..tcp };
    let arp = Packet { traits: Packet::NEIGHBOR, proto: NO_BYTE, ..gre };
    let malformed = Packet { traits: Packet::IPV4 | Packet::MALFORMED, ..tcp };
    let mut sets = Layers::default().sets;
    let block = sets.get_mut(&Name::block()).unwrap();
    block.held_by_mut(Holder::operator()).add(prefix("192.0.2.0/24"), None);
    for (body, expected) in [
        ("", [true, true, true]),
        ("src_mac = '04:04:04:04:04:04'\nrx_queue = 3", [true, true, true]),
        ("vlan = '!5'", [false, false, false]),
        ("src = '@block'", [true, true, false]),
        ("src = ['@block', '!192.0.2.1']", [false, false, false]),
        ("dst = '!@block'", [true, true, false]),
        ("state = '!established'", [true, true, false]),
        ("dport = '!22'", [true, false, false]),
        ("payload = '0:6869'", [true, false, false]),
        ("payload = '!2:21'", [true, false, false]),
    ] {
        let rule = &rules(&[body])[0];
        let holds =
            |packet| rule.holds(&ParsedPacket::new(&packet, &frame, State::Unknown, 3), &sets);
        assert_eq!([tcp, gre, arp].map(holds), expected, "{body}");
        assert!(!holds(malformed), "{body}");
    }
}

#[test]
fn the_first_match_skips_continue_and_other_interfaces() {
    let mut rules = rules(&["interfaces = 'eth1'", "", "dport = 22", "", ""]);
    Arc::make_mut(&mut rules[1]).action = Action::Continue;
    let policy = Policy { rules, ..Policy::default() };
    let (packet, eth0, sets) = (PlainPacket::default(), "eth0".parse().unwrap(), Sets::new());
    let met = policy.matching_rules(&packet, &eth0, &sets).map(|rule| &*rule.name);
    assert_eq!(met.collect::<Vec<_>>(), ["r1", "r3"]);
    assert_eq!(policy.first_match(&packet, &eth0, &sets), Some(&*policy.rules[3]));
}

#[test]
fn a_rule_prints_as_a_listing_and_as_flags() {
    let body = "interfaces = ['eth0', 'eth1']\ndport = [80, '!81']\ntcp_flags = ['syn,!ack', 'rst']\n\
        limit = { rate = '9/s', per = 'src', prefix4 = 24, ban = '1h' }\n\
        mark = 7\nlog = true\npriority = true\nsyncookies = true\ncomment = 'a b'";
    let text = rules(&[body])[0].text();
    assert_eq!(
        text.listing(),
        "interfaces eth0,eth1 dport 80,!81 tcp_flags syn,!ack|rst mark 7 \
         limit 9/s per src /24 ban 1h syncookies priority log # a b"
    );
    assert_eq!(
        text.flags(),
        "--interfaces eth0,eth1 --dport '80,!81' --tcp-flags 'syn,!ack' --tcp-flags rst \
         --limit 9/s,per=src,prefix4=24,ban=1h --mark 7 --syncookies --log --priority --comment 'a b'"
    );
    assert_eq!(rules(&["log = true"])[0].text().listing(), "everything log");
}

#[test]
fn values_are_written_as_they_are_read() {
    for action in ["pass", "continue", "xsk", "cpu:a", "forward:b", "program:c"] {
        assert_eq!(action.parse::<Action>().unwrap().to_string(), action);
    }
    let body = "src_mac = '02:00:5e:0a:00:01'\nether_type = ['llc', '!arp']\nsrc = ['@a', '::/0']\n\
        icmp_type = 'echo-request'\npayload = '0:0f/7f,2:00'\nstate = '!none'";
    assert_eq!(
        rules(&[body])[0].text().listing(),
        "src_mac 02:00:5e:0a:00:01 ether_type llc,!arp src @a,::/0 icmp_type echo-request \
         payload 0:0f/7f,2:00 state !none"
    );
}

proptest! {
    #[test]
    fn entries_behave_like_a_plain_map(
        listed in prop::collection::vec(any_prefix(), 0..40),
        steps in prop::collection::vec((any_prefix(), 0..4u8, 1..50i64), 0..300),
    ) {
        let mut entries = Entries::from(Arc::new(List::new(listed.clone())));
        let mut model: BTreeMap<Prefix, Option<Time>> = listed.iter().map(|&prefix| (prefix, None)).collect();
        let mut replica = entries.clone();
        for (prefix, kind, millis) in steps {
            let (before, time) = (entries.clone(), Time::from_millis(millis));
            if kind == 0 {
                prop_assert_eq!(entries.remove(prefix), model.remove(&prefix).is_some());
            } else if kind == 1 && millis < 10 {
                entries.expire(time, usize::MAX);
                model.retain(|_, expiry| outlasts(*expiry, Some(time)));
            } else {
                let expiry = (kind == 2).then_some(time);
                entries.add(prefix, expiry);
                let present = model.entry(prefix).or_insert(expiry);
                *present = present.zip(expiry).map(|(old, new)| old.max(new));
            }
            for (prefix, _) in entries.edits_since(&before) {
                replica.put(prefix, entries.hold(prefix));
            }
            let narrowest = model.iter().rfind(|(wider, _)| wider.contains(prefix));
            prop_assert_eq!(entries.container(prefix), narrowest.map(|(&a, &b)| (a, b)));
        }
        for entries in [entries, replica] {
            let all = Family::ALL.into_iter().flat_map(|family| entries.inside(Prefix::everything(family)));
            prop_assert_eq!(all.collect::<Vec<_>>(), model.clone().into_iter().collect::<Vec<_>>());
            prop_assert_eq!(entries.len(), model.len());
            prop_assert_eq!(entries.singles_len(), entries.singles().count());
        }
    }
}
