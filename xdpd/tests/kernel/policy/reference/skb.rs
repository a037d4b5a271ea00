//! The parser gives the same result for an skb in a TC program as for a frame in XDP.

use aya::Ebpf;
use aya::maps::PerCpuArray;
use aya::programs::SchedClassifier;
use bytemuck::pod_read_unaligned;
use xdpd_abi::context::{Context, Packet};
use xdpd_lab::reference::Random;
use xdpd_lab::{Program, binary, eventually, first_value, pin_to_cpu, scaled};

use crate::lifecycle::no_gap::resources::PINS;
use crate::support::testbed::Testbed;

/// Some kernels refuse a TC test run if the frame ends inside its IP header, or is larger than a
/// page.
const LENGTHS: std::ops::Range<usize> = 54..3000;

#[also_on(arm64)]
#[test]
fn the_parser_reads_an_skb_as_it_reads_an_xdp_frame() {
    let bed = Testbed::new(1, "[interfaces.eth0]");
    // A running capture makes every frame take the full parser. This capture's filter matches no
    // frame.
    let mut capture = bed.ctl_command("capture --interface eth0 --action tx -w -");
    let mut capture = capture.stdout(std::process::Stdio::null()).spawn().unwrap();
    let mut object = Ebpf::load_file(binary("baselines.bpf.o")).unwrap();
    let tc: &mut SchedClassifier = object.program_mut("parse_skb").unwrap().try_into().unwrap();
    tc.load().unwrap();
    let (xdp, tc) = (bed.program("eth0"), Program(tc.fd().unwrap().try_clone().unwrap()));
    let parsed = object.map("PARSED").unwrap();
    let parsed = PerCpuArray::<_, [u8; size_of::<Packet>()]>::try_from(parsed).unwrap();

    pin_to_cpu(0);
    let read_both_ways = |frame: &[u8]| -> [Packet; 2] {
        xdp.verdict(frame);
        tc.verdict(frame);
        let contexts = first_value(&format!("{PINS}/entry-1/contexts"));
        let context: Context = pod_read_unaligned(&contexts[..size_of::<Context>()]);
        [context.packet, pod_read_unaligned(&parsed.get(&0, 0).unwrap()[0])]
    };
    let first = xdpd_lab::frame::Packet::default().with(|packet| packet.proto = 6).bytes();
    eventually("the capture runs", || read_both_ways(&first)[0].traits & Packet::TCP != 0);

    let (mut random, mut traits) = (Random::new(1), 0);
    let policy = random.policy(64);
    for _ in 0..scaled(2000, 300) {
        let frame = random.frame(&policy);
        if LENGTHS.contains(&frame.len()) {
            let [in_xdp, in_tc] = read_both_ways(&frame);
            assert_eq!(in_xdp, in_tc, "{frame:02x?}");
            traits |= in_tc.traits;
        }
    }
    assert_eq!(traits, 2 * Packet::MALFORMED - 1, "some kind of frame was not among them");
    capture.kill().and_then(|()| capture.wait()).unwrap();
}
