//! Changes a forwarded frame's MAC addresses and VLAN tag.

use xdpd_abi::tables::Rewrite;

use crate::parse::headers::ether;
use crate::sys::calls::separately;
use crate::sys::frame::Frame;
use crate::sys::settings::on;
use crate::sys::tables::Tables;

separately! {
    /// Zero if there was no room for a tag.
    pub fn apply as xdpd_rewrite(frame, offset: &mut u64) {
        if !on!(uses.rewrites) {
            return 0;
        }
        rewrite(frame, Tables::get().at(*offset)).is_some().into()
    }
}

#[inline(always)]
fn rewrite(frame: Frame, rewrite: &Rewrite) -> Option<()> {
    let old: [u32; 3] = frame.read(0)?;
    let macs: [u32; 3] = core::array::from_fn(|at| old[at] & rewrite.keep[at] | rewrite.new[at]);
    let pops = rewrite.pop_vlan != 0 && ether::is_tag(frame.read(12)?);
    let pushes = rewrite.push_vlan != 0;
    if pops != pushes && !frame.move_start(if pops { 4 } else { -4 }) {
        return None;
    }
    (frame.write(0, macs) && (!pushes || frame.write(12, rewrite.push_vlan))).then_some(())
}
