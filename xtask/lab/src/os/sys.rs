//! The lab's unsafe code.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use aya::maps::{MapData, MapType};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{ProgramFd, loaded_programs};
use aya_obj::generated::{bpf_attr, bpf_cmd};

fn check(result: i64) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Binds a packet socket to a device. It receives incoming frames if `listens` is true, and
/// otherwise none.
pub fn bind_packet_socket(socket: &OwnedFd, device: u32, listens: bool) -> io::Result<()> {
    let (fd, on) = (socket.as_raw_fd(), 1i32);
    // SAFETY: both calls get a pointer to a live value, and its size.
    unsafe {
        let option = (&raw const on).cast();
        check(
            libc::setsockopt(fd, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, option, 4).into(),
        )?;
        let mut address: libc::sockaddr_ll = std::mem::zeroed();
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = if listens { (libc::ETH_P_ALL as u16).to_be() } else { 0 };
        address.sll_ifindex = device as i32;
        check(libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as u32).into())
    }
}

/// Makes the kernel kill the child when the thread that started it ends, even by a signal.
pub fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| check(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL).into()))
    };
}

/// Gives the calling thread real-time priority, so that no ordinary task runs on its CPU until it
/// sleeps.
pub fn use_real_time_priority() {
    give_real_time_priority(0);
}

/// Sets `SCHED_FIFO` on a thread. Zero means the calling thread.
pub(crate) fn give_real_time_priority(thread: libc::pid_t) {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads its parameter.
    check(unsafe { libc::sched_setscheduler(thread, libc::SCHED_FIFO, &raw const lowest) }.into())
        .unwrap();
}

/// The first value of a pinned array, however large it is.
pub fn first_value(pin: &str) -> Vec<u8> {
    let (map, key) = (MapData::from_pin(pin).unwrap(), 0u32);
    let info = map.info().unwrap();
    assert_eq!(info.map_type().unwrap(), MapType::Array);
    let mut value = vec![0; info.value_size() as usize];
    // SAFETY: the attributes are plain integers, and the key and the value have the array's sizes.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        let element = &mut attributes.__bindgen_anon_2;
        (element.map_fd, element.key) =
            (map.fd().as_fd().as_raw_fd() as u32, &raw const key as u64);
        element.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
        let command = bpf_cmd::BPF_MAP_LOOKUP_ELEM as i32;
        check(libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<bpf_attr>()))
            .expect("the lookup failed");
    }
    value
}

/// A copy of all that a pinned array holds. The array must be mappable.
pub fn array_contents<T: bytemuck::Pod>(pin: impl AsRef<Path>) -> Vec<T> {
    let map = MapData::from_pin(pin).unwrap();
    let info = map.info().unwrap();
    let bytes = info.value_size() as usize * info.max_entries() as usize;
    let memory = memmap2::MmapOptions::new().len(bytes).map_raw(&map.fd().as_fd()).unwrap();
    let mut copy = vec![T::zeroed(); bytes / size_of::<T>()];
    // SAFETY: the mapping is aligned to a page and at least as long as the copy. Any bytes make a `T`.
    unsafe { memory.as_ptr().cast::<T>().copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()) };
    copy
}

/// Detaches a pinned link, as `bpftool link detach` does. The pin stays, but the link is defunct.
pub fn detach_link(pin: &Path) {
    let link = FdLink::from(PinnedLink::from_pin(pin).unwrap());
    let id = link.info().unwrap().id();
    let call = |command: bpf_cmd, mut attributes: bpf_attr| {
        // SAFETY: neither command takes a pointer.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command as i32, &raw mut attributes, size_of::<bpf_attr>())
        };
        check(result).map(|()| result as i32).expect("cannot detach the link")
    };
    // SAFETY: the attributes are plain integers, and the first command returns a new descriptor.
    unsafe {
        let [mut open, mut detach]: [bpf_attr; 2] = std::mem::zeroed();
        open.__bindgen_anon_6.__bindgen_anon_1.link_id = id;
        let fd = OwnedFd::from_raw_fd(call(bpf_cmd::BPF_LINK_GET_FD_BY_ID, open));
        detach.link_detach.link_fd = fd.as_raw_fd() as u32;
        call(bpf_cmd::BPF_LINK_DETACH, detach);
    }
}

/// A loaded XDP program, for running frames through it with `BPF_PROG_TEST_RUN`.
pub struct Program(pub ProgramFd);

impl Program {
    pub const ABORTED: u32 = 0;
    pub const DROP: u32 = 1;
    pub const PASS: u32 = 2;
    pub const TX: u32 = 3;
    pub const REDIRECT: u32 = 4;

    pub fn by_id(id: u32) -> Option<Self> {
        loaded_programs().flatten().find(|info| info.id() == id)?.fd().ok().map(Self)
    }

    /// The program with this name that was loaded last.
    pub fn latest(name: &str) -> Option<Self> {
        let named = loaded_programs().flatten().filter(|info| info.name_as_str() == Some(name));
        named.max_by_key(|info| info.id())?.fd().ok().map(Self)
    }

    pub fn verdict(&self, frame: &[u8]) -> u32 {
        self.run(frame, 1).0
    }

    /// Runs the frame `repeat` times. Returns the last verdict, the resulting frame, and the mean
    /// time of a run in whole nanoseconds.
    pub fn run(&self, frame: &[u8], repeat: u32) -> (u32, Vec<u8>, Duration) {
        self.run_with(frame, repeat, &[])
    }

    /// Runs a multi-buffer frame that has only `first_buffer` bytes in its linear part. Needs Linux
    /// 6.18.
    pub fn run_split(&self, frame: &[u8], first_buffer: u32) -> (u32, Vec<u8>) {
        // The start of an `xdp_md`: `data` and `data_end`.
        let (verdict, frame, _) = self.run_with(frame, 1, &[0, first_buffer]);
        (verdict, frame)
    }

    fn run_with(&self, frame: &[u8], repeat: u32, context: &[u32]) -> (u32, Vec<u8>, Duration) {
        let mut out = vec![0u8; frame.len() + 256];
        // SAFETY: the attributes are plain integers, and the buffers come with their true sizes.
        let test = unsafe {
            let mut attributes: bpf_attr = std::mem::zeroed();
            let test = &mut attributes.test;
            (test.prog_fd, test.repeat) = (self.0.as_fd().as_raw_fd() as u32, repeat);
            (test.data_in, test.data_size_in) = (frame.as_ptr() as u64, frame.len() as u32);
            (test.data_out, test.data_size_out) = (out.as_mut_ptr() as u64, out.len() as u32);
            if !context.is_empty() {
                (test.ctx_in, test.ctx_size_in) =
                    (context.as_ptr() as u64, size_of_val(context) as u32);
            }
            let command = bpf_cmd::BPF_PROG_TEST_RUN as i32;
            check(libc::syscall(
                libc::SYS_bpf,
                command,
                &raw mut attributes,
                size_of::<bpf_attr>(),
            ))
            .expect("the test run failed");
            attributes.test
        };
        out.truncate(test.data_size_out as usize);
        (test.retval, out, Duration::from_nanos(test.duration.into()))
    }
}
