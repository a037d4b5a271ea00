//! Minimal programs that look up sockets. They handle only IPv4 without options, check no lengths
//! and count nothing.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX};
use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, bpf_fib_lookup as Route, bpf_sock};
use aya_ebpf::helpers::{
    bpf_check_mtu, bpf_fib_lookup, bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_gen_syncookie,
};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::IPV4;
use crate::sys::{read, write};

/// Both addresses, and then both ports.
type Tuple = [u32; 3];

#[inline(always)]
fn with_socket<T>(
    context: &XdpContext,
    work: impl FnOnce(*mut bpf_sock, u32) -> Option<T>,
) -> Option<T> {
    (read::<u16>(context, 12)? == IPV4 && read::<u8>(context, 23)? == 6).then_some(())?;
    let (mut tuple, namespace): (Tuple, _) = (read(context, 26)?, BPF_F_CURRENT_NETNS as u64);
    // SAFETY: the helper reads only the tuple. A socket that it finds is released exactly once.
    unsafe {
        let socket =
            bpf_skc_lookup_tcp(context.ctx.cast(), (&raw mut tuple).cast(), 12, namespace, 0);
        let result = work(socket, socket.as_ref()?.state);
        bpf_sk_release(socket.cast());
        result
    }
}

#[xdp]
pub fn pass_connected(context: XdpContext) -> u32 {
    with_socket(&context, |_, state| (state != BPF_TCP_LISTEN).then_some(XDP_PASS))
        .unwrap_or(XDP_DROP)
}

/// For a SYN whose only option is its MSS, so that the answer has the same length.
#[xdp]
pub fn answer_syn(context: XdpContext) -> u32 {
    answer(&context).map_or(XDP_PASS, |()| XDP_TX)
}

#[inline(always)]
fn answer(context: &XdpContext) -> Option<()> {
    let mut syn: [u32; 11] = read(context, 14)?;
    let cookie = with_socket(context, |socket, _| {
        let (ip, tcp) = syn.split_at_mut(5);
        let (ip, tcp) = (ip.as_mut_ptr().cast(), tcp.as_mut_ptr().cast());
        // SAFETY: the socket is held, and the helper only reads the headers, within their lengths.
        u64::try_from(unsafe { bpf_tcp_gen_syncookie(socket.cast(), ip, 20, tcp, 24) }).ok()
    })?;
    let [start, id, protocol, src, dst, ports, sequence, ..] = syn;
    let mut mtu = 0;
    // SAFETY: zeros make a query, and each helper writes only what it is given.
    let is_forwarded = unsafe {
        let mut route: Route = core::mem::zeroed();
        (route.family, route.ifindex) = (2, (*context.ctx).ingress_ifindex);
        (route.__bindgen_anon_3.ipv4_src, route.__bindgen_anon_4.ipv4_dst) = (src, dst);
        bpf_check_mtu(context.ctx.cast(), 0, &raw mut mtu, 0, 0);
        bpf_fib_lookup(context.ctx.cast(), &raw mut route, size_of::<Route>() as i32, 0) == 0
    };
    (!is_forwarded).then_some(())?;
    let numbers = [cookie as u32, u32::from_be(sequence).wrapping_add(1), 0x6012_7210];
    let [own, next, flags] = numbers.map(u32::to_be);
    let (ports, mss) = (ports.rotate_left(16), (0x0204_0000 | (mtu - 40) & 0xFFFF).to_be());
    let covered = [src, dst, 0x0006_0018_u32.to_be(), ports, own, next, flags, mss];
    let sum = covered.into_iter().map(u64::from).sum::<u64>();
    let sum = (0..3).fold(sum, |sum, _| (sum & 0xFFFF) + (sum >> 16));
    let [a, b, c, d, e, f]: [u16; 6] = read(context, 0)?;
    write(context, 0, [d, e, f, a, b, c])?;
    let sum = (!sum as u16).into();
    write(context, 14, [start, id, protocol, dst, src, ports, own, next, flags, sum, mss])
}
