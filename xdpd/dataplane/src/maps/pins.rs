//! The folder on bpffs whose pins keep the programs running while the daemon is down.
//!
//! | Folder | Holds |
//! |---|---|
//! | `links/` | Each interface's XDP link |
//! | `entry-N/` | The links' entry programs, and the program array that they call into |
//! | `ledger-N/` | The counters, the redirect maps and the tracepoint links |
//! | `flows-N/`, `xsk/` | The flow table behind `state`; the AF_XDP socket maps |
//! | `sources-N/` | The memory of sources behind `known`, `challenge` and the guard |
//! | `marks/`, `egress/` | The TC programs |
//! | `staging/`, `programs/` | Maps, only while programs are loaded; other people's programs |

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::{Itertools, chain};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use xdpd_abi::context::ENTRY_LAYOUT;
use xdpd_abi::flows;
use xdpd_abi::ledger::LAYOUT;
use xdpd_abi::maps::{self, Folder, Pin, Spec};

use xdpd_policy::DeviceName;
use xdpd_policy::error::{Context, Result, bail, error};

const USUAL_MOUNT: &str = "/sys/fs/bpf";
const LEDGER_PREFIX: &str = "ledger-";
const ENTRY_PREFIX: &str = "entry-";
const FLOWS_PREFIX: &str = "flows-";
const SOURCES_PREFIX: &str = "sources-";

/// Holds a lock on the folder, so no other daemon can use it while any clone lives.
#[derive(Clone)]
pub struct PinDir {
    root: PathBuf,
    _lock: Arc<File>,
}

impl PinDir {
    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).context("cannot use the pin directory")?;
        ensure_bpffs(&root)?;
        make_dir(&root)?;
        let lock = File::open(&root).context(format_args!("cannot open {}", root.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root, _lock: Arc::new(lock) }),
            Err(TryLockError::WouldBlock) => bail!(
                Refused,
                "another xdpd is using the pins in {}; stop it, or give this one its own --pin-dir",
                root.display()
            ),
            Err(cause) => Err(cause).context(format_args!("cannot lock {}", root.display())),
        }
    }

    pub fn links(&self) -> PathBuf {
        self.root.join("links")
    }

    pub fn ledger(&self) -> PathBuf {
        self.root.join(format!("{LEDGER_PREFIX}{LAYOUT}"))
    }

    pub fn entry(&self) -> PathBuf {
        self.root.join(format!("{ENTRY_PREFIX}{ENTRY_LAYOUT}"))
    }

    pub fn sockets(&self) -> PathBuf {
        self.root.join("xsk")
    }

    /// An interface's AF_XDP map, where consumers look for it.
    pub fn sockets_of(&self, interface: &DeviceName) -> PathBuf {
        self.sockets().join(pin_name(interface))
    }

    /// Inside the ledger's folder, since the queues' tracepoint programs are tied to its cpumap.
    pub fn queues(&self) -> PathBuf {
        self.ledger().join(format!("queues-{}", xdpd_abi::queues::LAYOUT))
    }

    pub fn marks(&self) -> PathBuf {
        self.root.join("marks")
    }

    pub fn egress(&self) -> PathBuf {
        self.root.join("egress")
    }

    pub fn flows(&self) -> PathBuf {
        self.root.join(format!("{FLOWS_PREFIX}{}", flows::LAYOUT))
    }

    pub fn sources(&self) -> PathBuf {
        self.root.join(format!("{SOURCES_PREFIX}{}", xdpd_abi::sources::LAYOUT))
    }

    pub fn callees(&self) -> PathBuf {
        self.root.join("programs")
    }

    pub fn staging(&self) -> PathBuf {
        self.root.join("staging")
    }

    /// Where a map is pinned. The path is empty for a map that has no pin.
    pub fn path_of<V>(&self, spec: &Spec<V>) -> PathBuf {
        spec.pin().map(|pin| self.path_of_pin(pin)).unwrap_or_default()
    }

    fn path_of_pin(&self, Pin { folder, file, version, .. }: Pin) -> PathBuf {
        let folder = match folder {
            Folder::Entry => self.entry(),
            Folder::Ledger => self.ledger(),
            Folder::Queues => self.queues(),
            Folder::Flows => self.flows(),
            Folder::Sources => self.sources(),
            Folder::Sockets => self.sockets(),
        };
        folder.join(if version == 1 { file.to_owned() } else { format!("{file}-v{version}") })
    }

    /// Lists the pins of a map's earlier versions, including grown counters such as `outcomes-256`.
    pub fn earlier_versions<V>(&self, spec: &Spec<V>) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        let Some(pin) = spec.pin() else { return Ok(found) };
        for version in 1..pin.version {
            let first = self.path_of_pin(Pin { version, ..pin });
            let has_grown = |path: &PathBuf| {
                let slots = file_name(path).rsplit('-').next().map(str::parse::<u32>);
                matches!(slots, Some(Ok(slots)) if *path == with_suffix(&first, slots))
            };
            let siblings = list(first.parent().unwrap_or(&self.root))?.into_iter();
            found.extend(siblings.filter(|path| *path == first || has_grown(path)));
        }
        Ok(found)
    }

    /// Lists the deletable pins of earlier map versions. Old counters stay, as totals include them.
    pub fn replaced_maps(&self) -> Result<Vec<PathBuf>> {
        let others = maps::ALL.iter().filter(|spec| spec.pin().is_some_and(|pin| !pin.is_counter));
        others.map(|spec| self.earlier_versions(spec)).flatten_ok().collect()
    }

    pub fn has_other_ledger(&self) -> Result<bool> {
        Ok(self.other_layouts()?.iter().any(|path| file_name(path).starts_with(LEDGER_PREFIX)))
    }

    /// Lists the `ledger-N`, `entry-N`, `flows-N` and `sources-N` folders whose N is not this build's.
    pub fn other_layouts(&self) -> Result<Vec<PathBuf>> {
        let (mut all, own) =
            (list(&self.root)?, [self.ledger(), self.entry(), self.flows(), self.sources()]);
        let prefixes = [LEDGER_PREFIX, ENTRY_PREFIX, FLOWS_PREFIX, SOURCES_PREFIX];
        let has_layout = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
        all.retain(|path| !own.contains(path) && has_layout(&file_name(path)));
        Ok(all)
    }

    /// Removes what xdpd pinned, and nothing else: the folder may be shared.
    pub fn remove_all(self) -> Result<()> {
        let layouts = [self.entry(), self.ledger(), self.flows(), self.sources()];
        let others = [self.links(), self.sockets(), self.marks(), self.egress(), self.staging()];
        chain!(self.other_layouts()?, others, layouts).try_for_each(|path| remove(&path))?;
        // Ignore errors: a mount point, or a folder that holds someone else's pins, should stay.
        let _ = fs::remove_dir(self.callees());
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

fn ensure_bpffs(root: &Path) -> Result<()> {
    let mounted = root.ancestors().find_map(|path| statfs(path).ok());
    if mounted.is_some_and(|mounted| mounted.filesystem_type() == BPF_FS_MAGIC) {
        return Ok(());
    }
    if !root.starts_with(USUAL_MOUNT) {
        let root = root.display();
        bail!(Refused, "{root} is not on a BPF filesystem; run `mount -t bpf bpf {root}`");
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), USUAL_MOUNT, Some("bpf"), flags, Some("mode=0700")).map_err(|cause| {
        error!(
            Refused,
            "nothing is mounted at {USUAL_MOUNT}, and xdpd may not mount it ({cause}); \
             as root, run `mount -t bpf bpf {USUAL_MOUNT}`"
        )
    })
}

pub fn make_dir(path: &Path) -> Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(|cause| {
        let advice = match cause.kind() {
            ErrorKind::PermissionDenied => "; create it for the user that runs xdpd",
            _ => "",
        };
        error!(Failed, "cannot create {}: {cause}{advice}", path.display())
    })
}

pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir).and_then(|items| items.map(|item| Ok(item?.path())).collect());
    match paths {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        paths => paths.context(format_args!("cannot list {}", dir.display())),
    }
}

/// Removes a pin or a folder of them, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context(format_args!("cannot remove {}", path.display())),
    }
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// bpffs allows no dot in a name, so `eth0.7` is pinned as `eth0:7`. No real name has a colon.
pub fn pin_name(name: &str) -> String {
    name.replace('.', ":")
}

pub fn device_of(pin: &Path) -> Option<DeviceName> {
    file_name(pin).replace(':', ".").parse().ok()
}

/// For example, `outcomes` with the suffix 256 is `outcomes-256`.
pub fn with_suffix(pin: &Path, suffix: impl Display) -> PathBuf {
    pin.with_file_name(format!("{}-{suffix}", file_name(pin)))
}
