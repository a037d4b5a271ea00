//! Runs things on other kernels, under QEMU's software emulation and with no outside network.

pub mod guest;
mod initramfs;
mod kernel;
pub mod kernel_tests;
pub mod systemd;
mod userland;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::packages;
use crate::shell::command;
use kernel::Kernel;

/// What a guest prints when all went well. Without it, the run has failed.
pub const SUCCESS: &str = "the guest is content";

/// Boots a guest with 4 CPUs, shows its console, and waits at most `minutes` for it to end.
pub fn boot(
    kernel: &Kernel,
    initramfs: &Path,
    minutes: u32,
    qemu_arguments: &[&str],
) -> Result<()> {
    packages::install(&[Machine::of(kernel.arch).package])?;
    let mut ending = boot_once(kernel, initramfs, minutes, qemu_arguments)?;
    if ending == Ending::StaleCode {
        println!("QEMU ran code that the kernel had already patched. Booting once more.");
        ending = boot_once(kernel, initramfs, minutes, qemu_arguments)?;
    }
    let release = &kernel.release;
    ensure!(ending == Ending::Success, "the guest with Linux {release} failed, or ran out of time");
    Ok(())
}

/// The machine that QEMU emulates for an architecture.
struct Machine {
    package: &'static str,
    arguments: &'static [&'static str],
    console: &'static str,
}

impl Machine {
    fn of(arch: Arch) -> Self {
        match arch {
            Arch::Amd64 => Self { package: "qemu-system-x86", arguments: &[], console: "ttyS0" },
            Arch::Arm64 => Self {
                package: "qemu-system-arm",
                // A common server core. Newer ones have pointer authentication, which is slow to
                // emulate.
                arguments: &["-machine", "virt,gic-version=3", "-cpu", "neoverse-n1"],
                console: "ttyAMA0",
            },
        }
    }
}

#[derive(PartialEq)]
enum Ending {
    Success,
    Failure,
    /// A CPU hit an `int3` that another CPU had already patched out. This is a race in QEMU.
    StaleCode,
}

fn boot_once(
    kernel: &Kernel,
    initramfs: &Path,
    minutes: u32,
    qemu_arguments: &[&str],
) -> Result<Ending> {
    let Machine { arguments, console, .. } = Machine::of(kernel.arch);
    // A guest with extra CPUs brings only one online. With many online, the race of
    // `Ending::StaleCode` would be almost certain.
    let online = if qemu_arguments.contains(&"-smp") { 1 } else { 4 };
    let mut qemu = command("timeout")
        .args(["--foreground", &format!("{minutes}m")])
        .arg(format!("qemu-system-{}", kernel.arch.machine()))
        .args(arguments)
        .args(["-accel", "tcg,thread=multi", "-smp", "4", "-m", "3G", "-no-reboot"])
        .args(["-nodefaults", "-display", "none", "-serial", "stdio"])
        .arg("-append")
        .arg(format!(
            "console={console} quiet loglevel=3 panic=-1 mitigations=off maxcpus={online}"
        ))
        .arg("-kernel")
        .arg(kernel.image())
        .arg("-initrd")
        .arg(initramfs)
        .args(qemu_arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    let mut ending = Ending::Failure;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        if line.ends_with(SUCCESS) {
            ending = Ending::Success;
        } else if line.contains(" int3: 0000 [#1]") {
            ending = Ending::StaleCode;
        }
        println!("{line}");
    }
    qemu.wait()?;
    Ok(ending)
}
