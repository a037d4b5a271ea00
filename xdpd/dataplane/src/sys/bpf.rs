//! The `bpf()` calls that Aya lacks, or makes in a way that could leave an interface unfiltered.
//!
//! Aya cannot size a map's value or check a pinned map's shape. It also falls back to a netlink
//! attachment that cannot be pinned, and closes a link whose update fails.

use std::ffi::CString;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya_obj::generated::bpf_cmd::{self, *};
use aya_obj::generated::bpf_map_type::{self, *};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_link_info, bpf_map_info, bpf_prog_info};
use bytemuck::Pod;

const PER_CPU_TYPES: [bpf_map_type; 3] =
    [BPF_MAP_TYPE_PERCPU_ARRAY, BPF_MAP_TYPE_PERCPU_HASH, BPF_MAP_TYPE_LRU_PERCPU_HASH];

/// Makes one `bpf()` call. `fill` sets the attributes, which start as zeros.
///
/// # Safety
/// Each pointer that `fill` stores must point to as many live bytes as the command reads or writes.
unsafe fn call(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: the union is plain integers, and the caller vouches for the pointers in it.
    let result = unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        fill(&mut attributes);
        libc::syscall(libc::SYS_bpf, command as i32, &raw mut attributes, size_of::<bpf_attr>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
/// As for [`call`], and the command must return a new descriptor.
unsafe fn open(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees valid pointers, and that the result is a new descriptor.
    unsafe { call(command, fill).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// A descriptor's number. Takes a reference, so that an owned descriptor is not closed here.
pub fn raw(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

pub fn pin(object: impl AsFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string that outlives the call.
    let pinned = unsafe {
        call(BPF_OBJ_PIN, |attr| {
            attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
            attr.__bindgen_anon_4.bpf_fd = raw(&object);
        })
    };
    pinned.map(drop)
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: as in `pin`.
    unsafe { open(BPF_OBJ_GET, |attr| attr.__bindgen_anon_4.pathname = path.as_ptr() as u64) }
}

/// # Safety
/// `T` must be one of the kernel's info structures.
unsafe fn info<T>(object: impl AsFd) -> io::Result<T> {
    // SAFETY: info structures hold only integers, so zeros are valid. Their pointer fields are then
    // null, so the kernel writes nothing but `info`.
    unsafe {
        let mut info: T = std::mem::zeroed();
        call(BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = raw(&object);
            attr.info.info_len = size_of::<T>() as u32;
            attr.info.info = &raw mut info as u64;
        })?;
        Ok(info)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapShape {
    pub kind: u32,
    pub value_size: u32,
    pub entries: u32,
    pub flags: u32,
}

impl From<bpf_map_info> for MapShape {
    fn from(info: bpf_map_info) -> Self {
        let bpf_map_info { type_, value_size, max_entries, map_flags, .. } = info;
        Self { kind: type_, value_size, entries: max_entries, flags: map_flags }
    }
}

pub fn shape_of(map: impl AsFd) -> io::Result<MapShape> {
    // SAFETY: it is an info structure.
    unsafe { info::<bpf_map_info>(map).map(MapShape::from) }
}

/// Creates a map with 32-bit keys, or a ring buffer. For a map of maps, `inner` is the template.
pub fn create_map(
    name: &str,
    shape: MapShape,
    inner: Option<BorrowedFd<'_>>,
) -> io::Result<OwnedFd> {
    let key_size = if shape.kind == BPF_MAP_TYPE_RINGBUF as u32 { 0 } else { 4 };
    // SAFETY: there are no pointers.
    unsafe {
        open(BPF_MAP_CREATE, |attr| {
            let map = &mut attr.__bindgen_anon_1;
            (map.map_type, map.key_size, map.value_size) = (shape.kind, key_size, shape.value_size);
            (map.max_entries, map.map_flags) = (shape.entries, shape.flags);
            map.inner_map_fd = inner.as_ref().map_or(0, raw);
            map.map_name.iter_mut().zip(name.bytes().take(15)).for_each(|(to, c)| *to = c as _);
        })
    }
}

/// A map from `u32` to `V`. A per-CPU map has one value per key for each possible CPU.
pub struct Map<V> {
    fd: OwnedFd,
    pub id: u32,
    pub shape: MapShape,
    value_size: usize,
    copies: usize,
    value: PhantomData<V>,
}

impl<V> AsFd for Map<V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<V: Pod> Map<V> {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let map = Self::with_shorter_values(fd)?;
        let is_exact = map.value_size == size_of::<V>();
        is_exact.then_some(map).ok_or_else(|| io::Error::other("it has another layout"))
    }

    /// Also accepts a map whose values are shorter than `V`; the missing bytes read as zeros. The
    /// other methods are safe only because of the sizes that are checked here.
    pub fn with_shorter_values(fd: OwnedFd) -> io::Result<Self> {
        // SAFETY: it is an info structure.
        let info: bpf_map_info = unsafe { info(&fd)? };
        let per_cpu = PER_CPU_TYPES.iter().any(|&kind| kind as u32 == info.type_);
        let value_size = info.value_size as usize;
        let is_padded = per_cpu && !value_size.is_multiple_of(8);
        if info.key_size != 4 || !(1..=size_of::<V>()).contains(&value_size) || is_padded {
            return Err(io::Error::other("it has another layout"));
        }
        let copies = if per_cpu { aya::util::nr_cpus().map_err(|(_, cause)| cause)? } else { 1 };
        Ok(Self { fd, id: info.id, shape: info.into(), value_size, copies, value: PhantomData })
    }

    /// # Safety
    /// `value` must point to `value_size * copies` bytes, which a lookup writes and an update
    /// reads. For `BPF_MAP_GET_NEXT_KEY` it must point to a writable `u32`. A delete ignores it.
    unsafe fn element(&self, command: bpf_cmd, key: Option<&u32>, value: u64) -> io::Result<bool> {
        // SAFETY: the key has the map's key size, and the caller vouches for the value.
        let result = unsafe {
            call(command, |attr| {
                attr.__bindgen_anon_2.map_fd = raw(self);
                attr.__bindgen_anon_2.key = key.map_or(0, |key| std::ptr::from_ref(key) as u64);
                attr.__bindgen_anon_2.__bindgen_anon_1.value = value;
            })
        };
        match result {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Every CPU's value. Empty if the key is absent.
    pub fn get_all(&self, key: u32) -> io::Result<Vec<V>> {
        let mut bytes = vec![0u8; self.value_size * self.copies];
        // SAFETY: the kernel writes one value for each copy.
        let found =
            unsafe { self.element(BPF_MAP_LOOKUP_ELEM, Some(&key), bytes.as_mut_ptr() as u64)? };
        let mut values = vec![V::zeroed(); if found { self.copies } else { 0 }];
        for (value, bytes) in values.iter_mut().zip(bytes.chunks(self.value_size)) {
            bytemuck::bytes_of_mut(value)[..self.value_size].copy_from_slice(bytes);
        }
        Ok(values)
    }

    pub fn get(&self, key: u32) -> io::Result<Option<V>> {
        Ok(self.get_all(key)?.first().copied())
    }

    /// In a per-CPU map, CPUs for which `values` has no item get zeros.
    pub fn set(&self, key: u32, values: &[V]) -> io::Result<()> {
        let mut bytes = vec![0u8; self.value_size * self.copies];
        for (bytes, value) in bytes.chunks_mut(self.value_size).zip(values) {
            bytes.copy_from_slice(&bytemuck::bytes_of(value)[..self.value_size]);
        }
        // SAFETY: the kernel reads one value for each copy.
        unsafe { self.element(BPF_MAP_UPDATE_ELEM, Some(&key), bytes.as_ptr() as u64).map(drop) }
    }

    pub fn remove(&self, key: u32) -> io::Result<()> {
        // SAFETY: the command takes no value.
        unsafe { self.element(BPF_MAP_DELETE_ELEM, Some(&key), 0).map(drop) }
    }

    pub fn keys(&self) -> io::Result<Vec<u32>> {
        let (mut keys, mut next) = (Vec::new(), 0u32);
        // SAFETY: the kernel writes one key to `next`.
        while unsafe { self.element(BPF_MAP_GET_NEXT_KEY, keys.last(), &raw mut next as u64)? } {
            keys.push(next);
        }
        Ok(keys)
    }
}

/// Loads an XDP program that does nothing, with an attach type that Aya may not offer.
pub fn load_empty_program(attach_type: u32, has_frags: bool) -> io::Result<OwnedFd> {
    use aya_obj::generated::{BPF_F_XDP_HAS_FRAGS, bpf_prog_type};
    // `r0 = XDP_PASS` and `exit`.
    let instructions: [[u8; 8]; 2] = [[0xB7, 0, 0, 0, 2, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    // SAFETY: the kernel only reads `insn_cnt` instructions and the licence, which is a C string.
    // Both buffers outlive the call, and the command returns a new descriptor.
    unsafe {
        open(BPF_PROG_LOAD, |attr| {
            let program = &mut attr.__bindgen_anon_3;
            program.prog_type = bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
            program.insns = instructions.as_ptr() as u64;
            program.insn_cnt = instructions.len() as u32;
            program.license = c"GPL".as_ptr() as u64;
            program.expected_attach_type = attach_type;
            program.prog_flags = if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 };
        })
    }
}

/// Runs an XDP program once on a copy of the frame. The kernel does not act on the verdict.
pub fn test_run(program: impl AsFd, frame: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads the frame, whose length it is told.
    let ran = unsafe {
        call(BPF_PROG_TEST_RUN, |attr| {
            attr.test.prog_fd = raw(&program);
            attr.test.data_in = frame.as_ptr() as u64;
            attr.test.data_size_in = frame.len() as u32;
        })
    };
    ran.map(drop)
}

pub fn program_info(program: impl AsFd) -> io::Result<bpf_prog_info> {
    // SAFETY: it is an info structure.
    unsafe { info(program) }
}

/// Returns a program's id, its number of runs and its total nanoseconds. The kernel counts runs and
/// time only while BPF statistics are on.
pub fn run_time(program: impl AsFd) -> io::Result<(u32, u64, u64)> {
    program_info(program).map(|info| (info.id, info.run_cnt, info.run_time_ns))
}

/// A BPF link, which keeps an XDP or TC program on a device while the link is open or pinned.
pub struct DeviceLink(pub OwnedFd);

impl DeviceLink {
    pub fn of_xdp(program: impl AsFd, device: u32, generic: bool) -> io::Result<Self> {
        use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};
        // SAFETY: there are no pointers.
        let link = unsafe {
            open(BPF_LINK_CREATE, |attr| {
                let link = &mut attr.link_create;
                link.__bindgen_anon_1.prog_fd = raw(&program);
                link.__bindgen_anon_2.target_ifindex = device;
                link.attach_type = bpf_attach_type::BPF_XDP as u32;
                link.flags = if generic { XDP_FLAGS_SKB_MODE } else { XDP_FLAGS_DRV_MODE };
            })
        };
        link.map(Self)
    }

    /// Replaces the program atomically. On failure the old one stays attached.
    pub fn replace(&self, program: impl AsFd) -> io::Result<()> {
        // SAFETY: there are no pointers.
        let updated = unsafe {
            call(BPF_LINK_UPDATE, |attr| {
                attr.link_update.link_fd = raw(&self.0);
                attr.link_update.__bindgen_anon_1.new_prog_fd = raw(&program);
            })
        };
        updated.map(drop)
    }

    /// Detaches the program at once. Merely closing an unpinned link detaches it a little later.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: there are no pointers.
        unsafe { call(BPF_LINK_DETACH, |attr| attr.link_detach.link_fd = raw(&self.0)).map(drop) }
    }

    /// Returns zero once the device is gone. XDP and tcx links have the index at the same offset.
    pub fn device_index(&self) -> io::Result<u32> {
        // SAFETY: it is an info structure, and every member of its union is plain data.
        unsafe { info::<bpf_link_info>(&self.0).map(|info| info.__bindgen_anon_1.xdp.ifindex) }
    }

    pub fn program_id(&self) -> io::Result<u32> {
        // SAFETY: it is an info structure.
        unsafe { info::<bpf_link_info>(&self.0).map(|info| info.prog_id) }
    }
}
