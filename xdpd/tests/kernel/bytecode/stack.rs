//! Every program stays well below the BPF stack limit, even with all features on.

use aya_obj::generated::{BPF_PSEUDO_CALL, bpf_insn};
use aya_obj::{Function, Object};

pub const OBJECT: &[u8] = include_bytes!("../../../../xdp-ebpf/object/xdpd.bpf.o");
const STACK_BYTES: u32 = 512;
const SPARE_BYTES: u32 = 96;
const FRAME_POINTER: u8 = 10;
const CALL: u8 = 0x85;
const MOVE_REGISTER: u8 = 0xBF;
const ADD_CONSTANT: u8 = 0x07;

/// A function's stack frame size: the largest offset that it uses below the frame pointer.
fn frame_bytes(code: &[bpf_insn]) -> u32 {
    let depth = |(at, insn): (usize, &bpf_insn)| match insn.code {
        MOVE_REGISTER if insn.src_reg() == FRAME_POINTER => {
            let next = code[at + 1..].iter().find(|next| next.dst_reg() == insn.dst_reg()).unwrap();
            assert_eq!(next.code, ADD_CONSTANT, "the test cannot follow instruction {at}");
            -next.imm
        }
        // Loads and stores.
        _ if insn.code & 7 <= 3 && [insn.src_reg(), insn.dst_reg()].contains(&FRAME_POINTER) => {
            -i32::from(insn.off)
        }
        _ => 0,
    };
    code.iter().enumerate().map(depth).max().unwrap() as u32
}

/// The stack use of the deepest call chain from `start`. Each frame is rounded up to 32 bytes, as
/// in Linux 6.1.
fn chain_bytes(linked: &Function, start: usize) -> u32 {
    let starts = linked.func_info.func_info.iter().map(|function| function.insn_off as usize);
    let end = starts.filter(|&other| other > start).min().unwrap_or(linked.instructions.len());
    let code = &linked.instructions[start..end];
    let calls = (start..)
        .zip(code)
        .filter(|(_, insn)| insn.code == CALL && u32::from(insn.src_reg()) == BPF_PSEUDO_CALL);
    let callees =
        calls.map(|(at, insn)| chain_bytes(linked, (at + 1).strict_add_signed(insn.imm as isize)));
    frame_bytes(code).max(1).next_multiple_of(32) + callees.max().unwrap_or(0)
}

/// The object contains the code of every feature, so no policy can need more stack than this.
#[test]
fn every_program_has_stack_to_spare() {
    let aligned = OBJECT.to_vec();
    let mut object = Object::parse(&aligned).unwrap();
    let sections = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_calls(&sections).unwrap();
    for (name, program) in &object.programs {
        let bytes = chain_bytes(&object.functions[&program.function_key()], 0);
        println!("{name}: {bytes} bytes of stack");
        assert!(bytes + SPARE_BYTES <= STACK_BYTES, "{name} takes {bytes} bytes of stack");
        // Sanity check: in `xdpd_plain` the tunnel hash calls the parser, so the chain has several
        // frames.
        assert!(name != "xdpd_plain" || bytes > 3 * 32, "the calls of {name} were not followed");
    }
}
