//! Tests that need the devices or CPUs of the QEMU guests.

mod bond;
mod cpus;
mod virtio;
