//! The ethtool ioctl. Offloads have the kernel's full names, such as `rx-lro` rather than `lro`.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_STRINGS: u32 = 0x1B;
const GET_PRIVATE_FLAGS: u32 = 0x27;
const GET_FEATURES: u32 = 0x3A;
const SET_FEATURES: u32 = 0x3B;
const GET_CHANNELS: u32 = 0x3C;
const SET_CHANNELS: u32 = 0x3D;
const PRIVATE_FLAG_NAMES: u32 = 2;
const FEATURE_NAMES: u32 = 4;
const MAX_NAMES: usize = 256;
const NAME_WORDS: usize = 8;

/// # Safety
/// `words` must start with a command, and be as long as that command's request and reply.
unsafe fn request(device: &str, words: &mut [u32]) -> io::Result<()> {
    // Any socket will do, because the ioctl uses only its network namespace.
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

/// Reads a string set: the names of the kernel's features, or of a driver's private flags.
fn names(device: &str, set: u32) -> io::Result<Vec<String>> {
    let mut words = vec![0; 3 + MAX_NAMES * NAME_WORDS];
    words[..2].copy_from_slice(&[GET_STRINGS, set]);
    // SAFETY: features and private flags each fit one 64-bit mask, far fewer than `MAX_NAMES`.
    unsafe { request(device, &mut words)? };
    Ok(words[3..].chunks(NAME_WORDS).take(words[2] as usize).map(text).collect())
}

fn text(words: &[u32]) -> String {
    let bytes = bytemuck::cast_slice(words).split(|&byte: &u8| byte == 0).next();
    String::from_utf8_lossy(bytes.unwrap_or_default()).into()
}

/// Reads the names of the features only once, because they are fixed when the kernel is built.
fn feature_names(device: &str) -> io::Result<&'static [String]> {
    static NAMES: OnceLock<Vec<String>> = OnceLock::new();
    match NAMES.get() {
        Some(names) => Ok(names),
        None => names(device, FEATURE_NAMES).map(|names| &**NAMES.get_or_init(|| names)),
    }
}

/// Returns the index of the 32-bit block that holds a feature, and the feature's mask in it.
fn locate(names: &[String], feature: &str) -> Option<(usize, u32)> {
    let index = names.iter().position(|name| name == feature)?;
    Some((index / 32, 1 << (index % 32)))
}

pub struct Features {
    names: &'static [String],
    /// Four masks for each block of 32 features: changeable, requested, active, never changed.
    blocks: Vec<[u32; 4]>,
}

impl Features {
    pub fn of(device: &str) -> io::Result<Self> {
        let names = feature_names(device)?;
        let count = names.len().div_ceil(32);
        let mut words = vec![0; 2 + count * 4];
        words[..2].copy_from_slice(&[GET_FEATURES, count as u32]);
        // SAFETY: the kernel writes at most `count` blocks.
        unsafe { request(device, &mut words)? };
        Ok(Self { names, blocks: words[2..].as_chunks().0.into() })
    }

    pub fn is_active(&self, feature: &str) -> bool {
        locate(self.names, feature).is_some_and(|(block, bit)| self.blocks[block][2] & bit != 0)
    }

    /// Counts a requested feature too, since it may turn on when the driver next changes a feature.
    pub(crate) fn is_active_or_requested(&self, feature: &str) -> bool {
        locate(self.names, feature).is_some_and(|(block, bit)| {
            let [changeable, requested, active, _] = self.blocks[block];
            (changeable & requested | active) & bit != 0
        })
    }
}

/// Changes several features at once. A driver may ignore a change, so read them back to be sure.
pub(crate) fn set_features(device: &str, changes: &[(String, bool)]) -> io::Result<()> {
    let names = feature_names(device)?;
    let count = names.len().div_ceil(32);
    // Each block has two words: a mask of the features to change, and their new values.
    let mut words = vec![0; 2 + count * 2];
    words[..2].copy_from_slice(&[SET_FEATURES, count as u32]);
    for (feature, on) in changes {
        let (block, bit) = locate(names, feature).ok_or(io::ErrorKind::Unsupported)?;
        words[2 + block * 2] |= bit;
        words[3 + block * 2] |= bit * u32::from(*on);
    }
    // SAFETY: the kernel reads exactly `count` blocks.
    unsafe { request(device, &mut words) }
}

pub(crate) fn private_flag(device: &str, flag: &str) -> io::Result<bool> {
    let mut value = [GET_PRIVATE_FLAGS, 0];
    // SAFETY: `ethtool_value` has two words.
    unsafe { request(device, &mut value)? };
    let found = locate(&names(device, PRIVATE_FLAG_NAMES)?, flag);
    Ok(found.is_some_and(|(block, bit)| block == 0 && value[1] & bit != 0))
}

/// Numbers of queues, as `ethtool -l` shows them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Channels {
    pub rx: u32,
    pub tx: u32,
    pub other: u32,
    pub combined: u32,
}

/// Returns the channels in use, and the maximum.
pub fn channels(device: &str) -> io::Result<(Channels, Channels)> {
    let mut words = [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: `ethtool_channels` has nine words.
    unsafe { request(device, &mut words)? };
    let counts_from = |first: usize| {
        let [rx, tx, other, combined] = std::array::from_fn(|kind| words[first + kind]);
        Channels { rx, tx, other, combined }
    };
    Ok((counts_from(5), counts_from(1)))
}

pub fn set_channels(device: &str, channels: Channels) -> io::Result<()> {
    let Channels { rx, tx, other, combined } = channels;
    // SAFETY: `ethtool_channels` has nine words.
    unsafe { request(device, &mut [SET_CHANNELS, 0, 0, 0, 0, rx, tx, other, combined]) }
}

pub fn driver(device: &str) -> io::Result<String> {
    let mut info = [0; 49];
    info[0] = GET_DRIVER;
    // SAFETY: `ethtool_drvinfo` has 196 bytes.
    unsafe { request(device, &mut info)? };
    Ok(text(&info[1..=NAME_WORDS]))
}

/// Returns the size of the receive ring, and its maximum.
pub fn receive_ring(device: &str) -> io::Result<(u32, u32)> {
    let mut rings = [GET_RINGS, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: `ethtool_ringparam` has nine words.
    unsafe { request(device, &mut rings)? };
    Ok((rings[5], rings[1]))
}
