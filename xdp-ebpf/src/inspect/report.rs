//! Tells the daemon of a packet to log, and of a source to ban.

use xdpd_abi::context::Context;
use xdpd_abi::inspection::{Checks, Event};
use xdpd_abi::tables::{Action, Selector};

use super::throttle;
use crate::sys::barriers::reload;
use crate::sys::frame::Frame;
use crate::sys::maps::send_event;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::interface;

#[inline(always)]
pub fn log_and_ban(frame: &Frame, context: &mut Context, checks: &Checks, action: &Action) {
    if on!(uses.logs) && checks.logs != 0 {
        report(frame, context, action.slot.into(), 0);
    }
    let bans =
        || (u32::from(checks.bans) << 1).wrapping_shr(reload(&context.inspection.is_limited));
    if on!(uses.bans) && bans() & 1 != 0 {
        report(frame, context, action.slot.into(), 1);
    }
}

global_fn! {
    fn report as xdpd_report(_frame: &Frame, context: &mut Context, rule, is_ban) {
        if !on!(uses.logs) && !on!(uses.bans) || on!(test_run.on) {
            return 0;
        }
        let left_out = match is_ban {
            0 => throttle::take_line(rule as u32),
            _ => throttle::allows_ban(context.packet.src).then_some(0),
        };
        if let Some(left_out) = left_out {
            send_event(|| Event {
                packet: context.packet,
                left_out,
                rule: rule as u16,
                interface: interface(Selector(context.selector)).slot as u16,
                is_ban: is_ban as u16,
                limit: context.inspection.is_limited as u16,
            });
        }
        0
    }
}
