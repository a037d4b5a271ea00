//! The eBPF programs of xdpd. Start at `programs` for the XDP entry points, then read `stages`.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod account;
mod act;
mod block;
mod classify;
mod depth;
mod hash;
mod inspect;
mod limit;
mod mark;
mod observe;
mod parse;
mod programs;
mod reply;
mod sample;
mod sources;
mod stages;
mod state;
mod sys;
mod trace;
