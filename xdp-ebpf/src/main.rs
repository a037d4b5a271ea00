//! The eBPF programs of xdpd. `programs` has the XDP ones, and `stages` what they do to a packet.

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
mod stages;
mod state;
mod sys;
mod trace;
