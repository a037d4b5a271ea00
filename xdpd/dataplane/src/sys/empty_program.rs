//! Loads an XDP program that does nothing, with an attach type that Aya may not offer.

use std::io;
use std::os::fd::OwnedFd;

use aya_obj::generated::BPF_F_XDP_HAS_FRAGS;
use aya_obj::generated::bpf_cmd::BPF_PROG_LOAD;
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_XDP;

use super::bpf;

/// `r0 = XDP_PASS` and `exit`.
const INSTRUCTIONS: [[u8; 8]; 2] = [[0xB7, 0, 0, 0, 2, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];

pub fn load(attach_type: u32, has_frags: bool) -> io::Result<OwnedFd> {
    let (instructions, license) = (INSTRUCTIONS, c"GPL");
    // SAFETY: the kernel only reads `insn_cnt` instructions and the licence, which is a C string.
    // Both buffers outlive the call, and the command returns a new descriptor.
    unsafe {
        bpf::open(BPF_PROG_LOAD, |attributes| {
            let program = &mut attributes.__bindgen_anon_3;
            program.prog_type = BPF_PROG_TYPE_XDP as u32;
            program.insns = instructions.as_ptr() as u64;
            program.insn_cnt = instructions.len() as u32;
            program.license = license.as_ptr() as u64;
            program.expected_attach_type = attach_type;
            program.prog_flags = if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 };
        })
    }
}
