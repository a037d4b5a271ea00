//! The rate limiter must load a token bucket's time before its owner. On arm64 an address
//! dependency enforces that order. An emulator would not reorder the loads, so this test inspects
//! the bytecode.

use aya_obj::Object;
use aya_obj::generated::bpf_insn;

use crate::bytecode::stack::OBJECT;

const LOAD_WORD: u8 = 0x79;
const AND_CONSTANT: u8 = 0x57;
const ADD_REGISTER: u8 = 0x0F;
const MOVE_REGISTER: u8 = 0xBF;
/// The offset of `full_at` in a token bucket. The owner is at offset 0.
const FULL_AT: i16 = 8;

/// Finds the instruction that last wrote `register`, following register-to-register moves.
fn origin(code: &[bpf_insn], register: u8) -> &bpf_insn {
    let is_store_or_jump = |insn: &bpf_insn| matches!(insn.code & 7, 2 | 3 | 5 | 6);
    let at = code
        .iter()
        .rposition(|insn| insn.dst_reg() == register && !is_store_or_jump(insn))
        .unwrap();
    match code[at].code {
        MOVE_REGISTER => origin(&code[..at], code[at].src_reg()),
        _ => &code[at],
    }
}

#[test]
fn the_address_of_a_buckets_owner_depends_on_the_load_of_its_time() {
    let aligned = OBJECT.to_vec();
    let object = Object::parse(&aligned).unwrap();
    let code = &object
        .functions
        .values()
        .find(|function| function.name == "xdpd_limit")
        .unwrap()
        .instructions;
    let mut dependencies = 0;
    for (at, [zero, add]) in code.array_windows().enumerate() {
        if (zero.code, zero.imm, add.code, add.src_reg())
            == (AND_CONSTANT, 0, ADD_REGISTER, zero.dst_reg())
        {
            let time = origin(&code[..at], zero.dst_reg());
            assert_eq!((time.code, time.off % 16), (LOAD_WORD, FULL_AT), "instruction {at}");
            let is_owner = |insn: &bpf_insn| {
                (insn.code, insn.src_reg(), insn.off) == (LOAD_WORD, add.dst_reg(), 0)
            };
            assert!(code[at..].iter().take(8).any(is_owner), "instruction {at}");
            dependencies += 1;
        }
    }
    // One where a bucket is chosen, and one where it is charged.
    assert!(dependencies >= 2);
}
