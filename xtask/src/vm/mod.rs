//! Runs things on other kernels, under QEMU's software emulation and with no outside network.

pub mod initramfs;
pub mod kernel;
pub mod systemd;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::packages;
use crate::shell::command;
use kernel::Kernel;

/// What a guest prints when all went well. Without it, the run has failed.
pub const SUCCESS: &str = "the guest is content";

/// Boots a guest with 4 CPUs, shows its console, and waits at most `minutes` for it to power off.
pub fn boot(
    kernel: &Kernel,
    initramfs: &Path,
    minutes: u32,
    qemu_arguments: &[&str],
) -> Result<()> {
    packages::install(&["qemu-system-x86"])?;
    let mut qemu = command("timeout")
        .args(["--foreground", &format!("{minutes}m"), "qemu-system-x86_64"])
        .args(["-accel", "tcg,thread=multi", "-smp", "4", "-m", "3G", "-no-reboot"])
        .args(["-nodefaults", "-display", "none", "-serial", "stdio"])
        .args(["-append", "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off", "-kernel"])
        .arg(kernel.image())
        .arg("-initrd")
        .arg(initramfs)
        .args(qemu_arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    let mut succeeded = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        succeeded |= line.ends_with(SUCCESS);
        println!("{line}");
    }
    qemu.wait()?;
    ensure!(succeeded, "the guest with Linux {} failed, or ran out of time", kernel.release);
    Ok(())
}
