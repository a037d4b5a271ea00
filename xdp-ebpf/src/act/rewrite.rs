//! Changes an outgoing frame's MAC addresses and VLAN tag.

use xdpd_abi::context::Context;
use xdpd_abi::tables::{Rewrite, Selector};

use crate::parse::headers::{ether, swapped};
use crate::sys::buffer::Buffer;
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::Bank;

global_fn! {
    /// Applies the [`Rewrite`] at `offset`. Returns zero if there was no room for a VLAN tag.
    pub fn apply as xdpd_rewrite(frame: &mut Frame, context: &mut Context, offset) {
        if !on!(uses.rewrites) {
            return 0;
        }
        rewrite(frame, Bank::of(Selector(context.selector)).at(offset)).is_some().into()
    }
}

/// Swaps the frame's MAC addresses, so that `XDP_TX` returns it to its sender.
#[inline(always)]
pub fn swap_macs(frame: &mut Frame) -> bool {
    frame.read(0).is_some_and(|macs| frame.write(0, swapped(macs)))
}

#[inline(always)]
fn rewrite(frame: &mut Frame, rewrite: &Rewrite) -> Option<()> {
    let old: [u32; 3] = frame.read(0)?;
    let macs: [u32; 3] = core::array::from_fn(|at| old[at] & rewrite.keep[at] | rewrite.new[at]);
    let pops = rewrite.pop_vlan != 0 && ether::is_tag(frame.read(12)?);
    let pushes = rewrite.push_vlan != 0;
    if pops != pushes && !frame.move_start(if pops { 4 } else { -4 }) {
        return None;
    }
    (frame.write(0, macs) && (!pushes || frame.write(12, rewrite.push_vlan))).then_some(())
}
