//! Creates or opens the kernel map that a row of [`xdpd_abi::maps`] describes.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;

use bytemuck::Pod;
use xdpd_abi::maps::{Kind, ONE_PER_CPU, Spec};
use xdpd_policy::error::{Context, Result, error};

use super::pins::{self, PinDir};
use crate::sys::bpf::{self, Map, MapShape};
use crate::sys::mapped::MappedArray;

/// The kernel sets this flag on every devmap.
const READ_ONLY_TO_PROGRAMS: u32 = 1 << 7;

pub fn shape<V>(spec: &Spec<V>) -> MapShape {
    let value_size = if spec.kind == Kind::RingBuf { 0 } else { spec.value_size };
    MapShape { kind: spec.kind as u32, value_size, entries: spec.entries, flags: spec.flags }
}

/// One more than the highest number that a CPU can have.
pub fn cpu_count() -> Result<u32> {
    Ok(xdpd_host::possible_cpus()?.last().map_or(1, |last| last + 1))
}

pub fn unpinned<V>(spec: Spec<V>) -> io::Result<OwnedFd> {
    bpf::create_map(&format!("xdpd_{}", spec.name.to_lowercase()), shape(&spec), None)
}

/// Creates an array that is not pinned, and maps it into memory.
pub fn mapped<V, W>(spec: Spec<V>) -> io::Result<MappedArray<W>> {
    MappedArray::new(unpinned(spec)?)
}

impl PinDir {
    /// Opens a pinned map, and creates it if it is not there.
    pub fn open_map<V: Pod>(&self, spec: Spec<V>) -> Result<Map<V>> {
        self.open_map_at(&self.path_of(&spec), spec)
    }

    /// Like [`Self::open_map`], for a map with several pinned instances, such as one per interface.
    pub fn open_map_at<V: Pod>(&self, path: &Path, spec: Spec<V>) -> Result<Map<V>> {
        Map::new(self.open_at(path, spec)?).context(format_args!("cannot use {}", path.display()))
    }

    /// Like [`Self::open_map`], and maps the array into memory.
    pub fn open_mapped<V, W>(&self, spec: Spec<V>) -> Result<MappedArray<W>> {
        let path = self.path_of(&spec);
        let array = MappedArray::new(self.open_at(&path, spec)?);
        array.context(format_args!("cannot map {}", path.display()))
    }

    /// Opens or creates the map at `path`. Refuses a map whose type or size differs from `spec`.
    pub fn open_at<V>(&self, path: &Path, spec: Spec<V>) -> Result<OwnedFd> {
        let entries = if spec.entries == ONE_PER_CPU { cpu_count()? } else { spec.entries };
        let shape = MapShape { entries, ..shape(&spec) };
        pins::make_dir(path.parent().unwrap_or(path))?;
        // The kernel allows only letters, digits, `_` and `.` in a map's name.
        let label = pins::file_name(path).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let create = || {
            let fd = bpf::create_map(&format!("xdpd_{label}"), shape, None)?;
            bpf::pin(&fd, path).map(|()| fd)
        };
        let fd = match bpf::open_pin(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => create(),
            opened => opened,
        };
        let fd = fd.context(format_args!("cannot open or create the map {}", path.display()))?;
        let fits = |found: MapShape| {
            MapShape { flags: found.flags & !READ_ONLY_TO_PROGRAMS, ..found } == shape
        };
        bpf::shape_of(&fd).is_ok_and(fits).then_some(fd).ok_or_else(|| not_ours(path))
    }
}

pub fn not_ours(path: &Path) -> xdpd_policy::error::Error {
    error!(
        Refused,
        "{} is not the map that xdpd pinned; stop the service and run `xdpd --cleanup`",
        path.display()
    )
}
