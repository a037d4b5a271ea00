//! Fills the memory of sources to its stated size, and floods it.

use xdpd_abi::context::Address;
use xdpd_abi::sources::known::{Known, Proof};
use xdpd_abi::sources::{Client, Service, Source};

use crate::SECOND;
use crate::datapath::Memory;

const MILLION: u32 = 1_000_000;

#[test]
fn a_million_proved_sources_fit_and_no_forger_displaces_one() {
    let memory = Memory::new();
    memory.reset(1);
    // Half of them are IPv4 addresses, and half IPv6 networks.
    let known = |number: u32, now| {
        let (is_ipv4, bits) =
            (number.is_multiple_of(2), u64::from(number.wrapping_mul(2_654_435_761)));
        let high = if is_ipv4 { bits << 32 } else { 0x2001 << 48 | bits << 16 };
        let source = Source::of(&memory, Client::new(Address { high, low: 0 }, is_ipv4));
        Known::of(&memory, source, now).unwrap()
    };
    let proved = |now| (0..MILLION).filter(|&number| known(number, now).proved().is_some()).count();
    (0..MILLION).for_each(|number| known(number, SECOND).prove(Proof::Handshake));
    let before = proved(SECOND);
    assert!(before >= 998_000, "{before}");

    // A forger can become seen, and can guess an answer, but cannot shake hands.
    let later = 3600 * SECOND;
    for number in MILLION..6 * MILLION {
        known(number, later).see(Service(1 + u64::from(number % 7)), 3, false);
        known(number, later).prove(Proof::Answer);
    }
    assert!(proved(later) >= before);
}
