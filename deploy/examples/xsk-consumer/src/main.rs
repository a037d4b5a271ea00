//! Receives the frames that xdpd's `xsk` action picks, and prints a line for each.
//!
//! Usage: `xsk-consumer IFACE [QUEUE [PIN_DIR]]`, as root. Run one for each receive queue. It loads
//! no program: it only puts its socket into the map that xdpd has pinned. When it exits, the kernel
//! takes the socket out again, and the frames go to the host's stack.

#![allow(unsafe_code, reason = "AF_XDP shares its frame buffers with the kernel")]

use std::ffi::CString;
use std::num::NonZeroU32;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::ptr::NonNull;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Map, MapData, XskMap};
use memmap2::MmapMut;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use xdpilone::{IfInfo, Socket, SocketConfig, Umem, UmemConfig};

const FRAMES: u32 = 2048;
const FRAME_SIZE: u32 = 4096;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let interface = arguments.next().context("usage: xsk-consumer IFACE [QUEUE [PIN_DIR]]")?;
    let queue: u32 = arguments.next().map_or(Ok(0), |queue| queue.parse())?;
    let pins = arguments.next().unwrap_or("/sys/fs/bpf/xdpd".into());
    let failed = |cause| anyhow!("cannot open an AF_XDP socket on {interface}: {cause}");

    let mut memory = MmapMut::map_anon((FRAMES * FRAME_SIZE) as usize)?;
    let area = NonNull::from(&mut memory[..]);
    let config = UmemConfig { fill_size: FRAMES, frame_size: FRAME_SIZE, ..UmemConfig::default() };
    // SAFETY: the mapping is page-aligned and outlives the socket.
    let umem = unsafe { Umem::new(config, area) }.map_err(failed)?;
    let mut device = IfInfo::invalid();
    device.from_name(&CString::new(&*interface)?).map_err(failed)?;
    device.set_queue(queue);
    let socket = Socket::with_shared(&device, &umem).map_err(failed)?;
    let mut free = umem.fq_cq(&socket).map_err(failed)?;
    let rings = SocketConfig { rx_size: NonZeroU32::new(FRAMES), tx_size: None, bind_flags: 0 };
    let rings = umem.rx_tx(&socket, &rings).map_err(failed)?;
    let mut received = rings.map_rx().map_err(failed)?;
    umem.bind(&rings).map_err(failed)?;
    let mut give_back = |offsets: Vec<u64>| {
        let mut ring = free.fill(offsets.len() as u32);
        ring.insert(offsets.into_iter());
        ring.commit();
    };
    give_back((0..FRAMES).map(|frame| u64::from(frame * FRAME_SIZE)).collect());

    // SAFETY: the socket stays open until the program ends.
    let fd = unsafe { BorrowedFd::borrow_raw(received.as_raw_fd()) };
    // bpffs allows no dot in a name, so xdpd writes a colon in its place.
    let pin = Path::new(&pins).join("xsk").join(interface.replace('.', ":"));
    let map =
        MapData::from_pin(&pin).with_context(|| format!("is {interface} attached to xdpd?"))?;
    XskMap::try_from(Map::XskMap(map))?.set(queue, fd, 0)?;
    println!("listening on {interface}, queue {queue}");

    loop {
        poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], PollTimeout::NONE)?;
        let (mut ring, mut done) = (received.receive(64), Vec::new());
        while let Some(descriptor) = ring.read() {
            // SAFETY: this program owns the frame until it gives it back to the kernel.
            let frame = unsafe {
                let start = area.cast::<u8>().add(descriptor.addr as usize);
                NonNull::slice_from_raw_parts(start, descriptor.len as usize).as_ref()
            };
            let start: String = frame.iter().take(64).map(|byte| format!("{byte:02x}")).collect();
            println!("{} bytes: {start}", frame.len());
            done.push(descriptor.addr);
        }
        ring.release();
        give_back(done);
    }
}
