//! The eBPF programs of xdpd: parse, classify, limit, act, count; and the tracepoints.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod act;
mod classify;
mod hash;
mod limit;
mod mark;
mod observe;
mod parse;
mod program;
mod sys;
mod trace;
