//! A NIC's driver, ring and offloads. Offloads go by the kernel's full names.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_STRINGS: u32 = 0x1B;
const GET_STRING_SET_INFO: u32 = 0x37;
const GET_FEATURES: u32 = 0x3A;
const SET_FEATURES: u32 = 0x3B;
const FEATURE_NAMES: u32 = 4;
const NAME_WORDS: usize = 8;

/// # Safety
/// `words` must start with a command, and be as long as that command's request and reply.
unsafe fn request(device: &str, words: &mut [u32]) -> io::Result<()> {
    // Any socket will do: it only names the network namespace.
    let socket = UnixDatagram::unbound()?;
    // SAFETY: `ifreq` is plain data, and the caller vouches for the buffer that it points at.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(device.bytes().take(15)).for_each(|(to, c)| *to = c as _);
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A feature's position, and how many blocks of 32 features there are.
fn locate(device: &str, feature: &str) -> io::Result<(usize, usize)> {
    let mut info = [GET_STRING_SET_INFO, 0, 0, 0, 0];
    info[2..4].copy_from_slice(bytemuck::cast_slice(&[1u64 << FEATURE_NAMES]));
    // SAFETY: the reply has one count, since the mask has one bit.
    unsafe { request(device, &mut info)? };
    let count = info[4] as usize;

    let mut names = vec![0; 3 + count * NAME_WORDS];
    names[..3].copy_from_slice(&[GET_STRINGS, FEATURE_NAMES, count as u32]);
    // SAFETY: there is room for every name, and their number is fixed when the kernel is built.
    unsafe { request(device, &mut names)? };
    let is_it = |name: &[u32]| {
        bytemuck::cast_slice(name).split(|&byte| byte == 0).next() == Some(feature.as_bytes())
    };
    let position = names[3..].chunks(NAME_WORDS).position(is_it);
    Ok((position.ok_or(io::ErrorKind::Unsupported)?, count.div_ceil(32)))
}

pub fn feature(device: &str, feature: &str) -> io::Result<bool> {
    let (position, blocks) = locate(device, feature)?;
    // Each block is: available, requested, active, never changed.
    let mut words = vec![0; 2 + blocks * 4];
    words[..2].copy_from_slice(&[GET_FEATURES, blocks as u32]);
    // SAFETY: the kernel writes no more blocks than it is told of.
    unsafe { request(device, &mut words)? };
    Ok(words[2 + position / 32 * 4 + 2] >> (position % 32) & 1 != 0)
}

/// A driver may ignore the wish, so read the feature again to be sure.
pub fn set_feature(device: &str, feature: &str, on: bool) -> io::Result<()> {
    let (position, blocks) = locate(device, feature)?;
    // Each block is: which to change, and their new values.
    let mut words = vec![0; 2 + blocks * 2];
    words[..2].copy_from_slice(&[SET_FEATURES, blocks as u32]);
    let bit = 1 << (position % 32);
    words[2 + position / 32 * 2..][..2].copy_from_slice(&[bit, if on { bit } else { 0 }]);
    // SAFETY: the kernel reads as many blocks as it is told of.
    unsafe { request(device, &mut words) }
}

pub fn driver(device: &str) -> io::Result<String> {
    let mut info = [0; 49];
    info[0] = GET_DRIVER;
    // SAFETY: `ethtool_drvinfo` has 196 bytes.
    unsafe { request(device, &mut info)? };
    let name = bytemuck::cast_slice(&info[1..=NAME_WORDS]).split(|&byte: &u8| byte == 0).next();
    Ok(String::from_utf8_lossy(name.unwrap_or_default()).into())
}

/// The receive ring's size, and the most that it can be.
pub fn receive_ring(device: &str) -> io::Result<(u32, u32)> {
    let mut rings = [GET_RINGS, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: `ethtool_ringparam` has nine words.
    unsafe { request(device, &mut rings)? };
    Ok((rings[5], rings[1]))
}
