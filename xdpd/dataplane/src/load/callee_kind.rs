//! Finds out why the kernel will not let xdpd call another XDP program.
//!
//! All programs in one array must agree on their attach type and on multi-buffer support. The
//! kernel shows neither property, and gives the same error for either mismatch. So this puts the
//! program into an array of its own, and tests which kind of empty program that array then accepts.

use std::io;
use std::os::fd::OwnedFd;

use aya_obj::generated::bpf_attach_type::{BPF_XDP, BPF_XDP_CPUMAP, BPF_XDP_DEVMAP};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY;
use itertools::{chain, iproduct};

use crate::sys::bpf::{self, Map, MapShape, create_map};

const FRAGS_SECTION: &str = "SEC(\"xdp.frags\") in C or #[xdp(frags)] in Aya";

/// The attach types that xdpd cannot call, each with its name and the cure.
const WRONG_TYPES: [(u32, &str, &str); 3] = [
    (BPF_XDP_CPUMAP as u32, "BPF_XDP_CPUMAP", "build it for an interface, not for a cpumap"),
    (BPF_XDP_DEVMAP as u32, "BPF_XDP_DEVMAP", "build it for an interface, not for a devmap"),
    (0, "0", "have its loader set expected_attach_type, as libbpf and Aya do"),
];

fn fault_of(attach_type: u32) -> Option<String> {
    let (_, name, cure) = WRONG_TYPES.iter().find(|(wrong, ..)| *wrong == attach_type)?;
    Some(format!("its attach type is {name}, and xdpd can call only BPF_XDP; {cure}"))
}

/// Says why a program does not fit into xdpd's program array, and what to change.
pub fn explain_mismatch(program: &OwnedFd) -> String {
    let lacks_frags =
        format!("it has to take multi-buffer frames, as xdpd does; build it with {FRAGS_SECTION}");
    let kind = find_kind(program).ok().flatten();
    match kind.map(|(attach_type, has_frags)| (fault_of(attach_type), has_frags)) {
        Some((Some(wrong_type), true)) => wrong_type,
        Some((Some(wrong_type), false)) => format!("{wrong_type}. Also, {lacks_frags}"),
        Some((None, false)) => lacks_frags,
        Some((None, true)) | None => "it differs from xdpd's programs, which have the attach type \
            BPF_XDP and take multi-buffer frames; load it in that way, and under the same \
            net.core.bpf_jit_enable"
            .into(),
    }
}

/// The program's attach type, and whether it takes multi-buffer frames.
fn find_kind(program: &OwnedFd) -> io::Result<Option<(u32, bool)>> {
    let kind = BPF_MAP_TYPE_PROG_ARRAY as u32;
    let shape = MapShape { kind, value_size: 4, entries: 1, flags: 0 };
    let array = Map::<u32>::new(create_map("xdpd_probe", shape, None)?)?;
    // The first program stored in a program array fixes the kind of program that it accepts.
    array.set(0, &[bpf::raw(program)])?;
    // Try `BPF_XDP` first, because older kernels do not compare attach types and accept any.
    let attach_types = chain([BPF_XDP as u32], WRONG_TYPES.map(|(wrong, ..)| wrong));
    for (attach_type, has_frags) in iproduct!(attach_types, [true, false]) {
        let probe = bpf::load_empty_program(attach_type, has_frags)?;
        if array.set(0, &[bpf::raw(&probe)]).is_ok() {
            return Ok(Some((attach_type, has_frags)));
        }
    }
    Ok(None)
}
