//! Tests that need the devices or CPUs of the QEMU guests.

mod bond;
mod cpus;
mod drivers;
mod many_cpus;
mod marks;
mod vlan;

#[needs(guest)]
#[also_on(linux_6_1)]
#[test]
fn nftables_sees_the_mark() {
    crate::actions::handover::nftables_sees_the_mark();
}
