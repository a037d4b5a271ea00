//! Picks the packets that the daemon gets as samples.

use xdpd_abi::context::Context;
use xdpd_abi::sampling::{Stratum, Stride, Strides};

use crate::state;
use crate::sys::frame::Frame;
use crate::sys::kernel::random;
use crate::sys::maps::send_sample;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::slot::{Slot, member};

/// The first sampling step, which counts every packet once. Returns true if the packet is picked.
#[inline(always)]
pub fn count(strides: Slot<Strides>) -> bool {
    add(member!(strides, first), 1)
}

#[inline(always)]
pub fn is_due(strides: Slot<Strides>) -> bool {
    let first = member!(strides, first);
    member!(first, count).load() >= member!(first, due).load()
}

/// The second sampling step, for a picked packet whose outcome is known.
#[inline(always)]
pub fn offer(frame: &Frame, context: &mut Context, strides: Slot<Strides>) {
    let first = member!(strides, first);
    let packets = member!(first, count).load();
    restart(first);
    let stratum = Stratum::of(context.trace.outcome, || state::of(frame, context));
    let Some(stride) = member!(strides, strata).get(stratum as usize) else { return };
    // If the ring is full, the count carries over into the next sample's weight.
    if add(stride, packets) && send(frame, context, member!(stride, count).load().into()) != 0 {
        restart(stride);
    }
}

global_fn! {
    /// Zero if the ring is full.
    fn send as xdpd_send_sample(frame: &Frame, context: &mut Context, weight) {
        if !on!(flows_read_only) {
            return 0;
        }
        let ends_handshake = state::ends_handshake(frame, context);
        let flags = [state::is_served(&context.packet), ends_handshake];
        send_sample(frame, context, weight as u32, flags).into()
    }
}

#[inline(always)]
fn add(stride: Slot<Stride>, packets: u32) -> bool {
    let count = member!(stride, count).load().wrapping_add(packets);
    member!(stride, count).store(count);
    count >= member!(stride, due).load()
}

#[inline(always)]
fn restart(stride: Slot<Stride>) {
    let (mean, credit) = (member!(stride, mean), member!(stride, credit));
    credit.store(credit.load().checked_sub(1).unwrap_or_else(|| {
        mean.store((2 * mean.load() + 1).min(Stride::MAX_MEAN));
        Stride::CREDIT_AFTER_DOUBLING
    }));
    let choices = u64::from(2 * mean.load()).saturating_sub(1);
    member!(stride, due).store(1 + ((u64::from(random()) * choices) >> 32) as u32);
    member!(stride, count).store(0);
}
