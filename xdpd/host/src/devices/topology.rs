//! Which CPUs are close to a NIC, and which of them serve its interrupts.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use xdpd_policy::Cpus;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// The CPUs on the NIC's NUMA node. Empty for a virtual device.
    pub local_cpus: BTreeSet<u32>,
    pub interrupt_cpus: BTreeSet<u32>,
}

impl Topology {
    /// `dir` is the device's folder in /sys.
    pub fn of(dir: PathBuf) -> Self {
        Self::read(&dir, Path::new("/proc/irq"))
    }

    fn read(dir: &Path, irqs: &Path) -> Self {
        let cpus =
            |path: PathBuf| Some(fs::read_to_string(path).ok()?.trim().parse::<Cpus>().ok()?.0);
        // A virtio NIC sits one level below its PCI function.
        let parents = ["device", "device/.."].map(|path| dir.join(path));
        let Some(function) = parents.iter().find(|path| path.join("local_cpulist").exists()) else {
            return Self::default();
        };
        let vectors = fs::read_dir(function.join("msi_irqs")).into_iter().flatten().flatten();
        let serving = vectors.filter_map(|vector| {
            let irq = irqs.join(vector.file_name());
            cpus(irq.join("effective_affinity_list"))
                .or_else(|| cpus(irq.join("smp_affinity_list")))
        });
        Self {
            local_cpus: cpus(function.join("local_cpulist")).unwrap_or_default(),
            interrupt_cpus: serving.flatten().collect(),
        }
    }
}

/// Picks the online CPUs that are local to these NICs and serve none of their interrupts. If no CPU
/// is local, all count as local. If every local CPU serves interrupts, picks all local CPUs.
pub fn best_cpus<'a>(
    nics: impl IntoIterator<Item = &'a Topology>,
    online: &BTreeSet<u32>,
) -> BTreeSet<u32> {
    let (mut local, mut serving) = (BTreeSet::new(), BTreeSet::new());
    for nic in nics {
        local.extend(nic.local_cpus.intersection(online));
        serving.extend(&nic.interrupt_cpus);
    }
    let local = if local.is_empty() { online.clone() } else { local };
    Some(&local - &serving).filter(|idle| !idle.is_empty()).unwrap_or(local)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_node_and_the_interrupts() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("eth0/device/local_cpulist", "4-7,12\n"),
            ("eth0/device/msi_irqs/40", "msix"),
            ("eth0/device/msi_irqs/41", "msix"),
            ("irq/40/effective_affinity_list", "4\n"),
            ("irq/41/smp_affinity_list", "5\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let nic = Topology::read(&root.path().join("eth0"), &root.path().join("irq"));
        assert_eq!(best_cpus([&nic], &(0..16).collect()), [6, 7, 12].into());
        assert_eq!(best_cpus([&nic], &(0..6).collect()), [4, 5].into());
        assert_eq!(best_cpus([&nic], &(0..2).collect()), [0, 1].into());
    }
}
