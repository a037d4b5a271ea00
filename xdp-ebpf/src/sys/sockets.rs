//! Socket lookups, and the kernel's SYN cookie helpers.

use core::arch::asm;
use core::mem::offset_of;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, bpf_sock};
use aya_ebpf::helpers::{
    bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_check_syncookie,
    bpf_tcp_gen_syncookie,
};

use super::barriers::{hide_from_compiler, reload};
use super::kernel::probe;
use super::settings::{on, setting};

/// A counted reference to a kernel socket, which is released on drop.
pub struct Socket {
    socket: *mut bpf_sock,
    state: u32,
}

/// Copies of a segment's headers.
pub struct Handshake<'a> {
    pub ip: &'a [u32; 10],
    pub tcp: &'a [u8; 80],
    pub tcp_length: u64,
}

impl Socket {
    /// `tuple` has the remote and the local address, and then their ports. For TCP, this also finds
    /// connections that are half open or in TIME_WAIT.
    #[inline(always)]
    pub fn find<const WORDS: usize>(
        program: &impl EbpfContext,
        tuple: &[u32; WORDS],
        is_tcp: bool,
    ) -> Option<Self> {
        let (context, size) = (program.as_ptr(), size_of_val(tuple) as u32);
        let (tuple, namespace) = (tuple.as_ptr().cast_mut().cast(), BPF_F_CURRENT_NETNS as u64);
        // SAFETY: the context is the program's, and the helpers only read `size` bytes of the tuple.
        // Each returns a reference or null.
        unsafe {
            match is_tcp {
                true => Self::from_lookup(bpf_skc_lookup_tcp(context, tuple, size, namespace, 0)),
                false => Self::from_lookup(bpf_sk_lookup_udp(context, tuple, size, namespace, 0)),
            }
        }
    }

    /// Reads the state in `asm!`, so that the compiler cannot merge the TCP and the UDP load. The
    /// verifier lets no single instruction read both kinds of socket.
    ///
    /// # Safety
    /// `socket` is null, or a reference that nothing else will release.
    #[inline(always)]
    unsafe fn from_lookup(socket: *mut bpf_sock) -> Option<Self> {
        if socket.is_null() {
            return None;
        }
        let state: u64;
        // SAFETY: the socket is held, and every kind of socket has a state.
        unsafe {
            asm!(
                "{state} = *(u32 *)({socket} + {offset})",
                state = lateout(reg) state,
                socket = in(reg) socket,
                offset = const offset_of!(bpf_sock, state),
                options(nostack),
            );
        }
        Some(Self { socket, state: state as u32 })
    }

    /// One of the kernel's `TCP_*` states.
    #[inline(always)]
    pub fn state(&self) -> u32 {
        self.state
    }

    /// Whether the socket receives from only one device, as after `SO_BINDTODEVICE`.
    #[inline(always)]
    pub fn is_bound_to_device(&self) -> bool {
        // SAFETY: the socket is held, and every kind of socket has this field.
        unsafe { (&raw const (*self.socket).bound_dev_if).read_volatile() != 0 }
    }

    /// Returns `None` unless the SYN queue is full. On success, the listener expects cookies.
    #[inline(always)]
    pub fn make_cookie(&self, syn: &Handshake<'_>) -> Option<u32> {
        let (ip, tcp) = (syn.ip.as_ptr().cast_mut().cast(), syn.tcp.as_ptr().cast_mut().cast());
        // Written so that the verifier sees a length that is in bounds.
        let length = hide_from_compiler(syn.tcp_length).wrapping_sub(20) % 64 / 4 * 4;
        let length = hide_from_compiler(length).min(40) as u32 + 20;
        // SAFETY: the socket is held, and the helper only reads the headers, within their lengths.
        let result = unsafe {
            bpf_tcp_gen_syncookie(self.socket.cast(), ip, size_of_val(syn.ip) as u32, tcp, length)
        };
        (result >= 0).then_some(result as u32)
    }

    #[inline(always)]
    pub fn accepts_cookie(&self, ack: &Handshake<'_>) -> bool {
        let (ip, tcp) = (ack.ip.as_ptr().cast_mut().cast(), ack.tcp.as_ptr().cast_mut().cast());
        // SAFETY: as in `make_cookie`.
        unsafe {
            bpf_tcp_check_syncookie(self.socket.cast(), ip, size_of_val(ack.ip) as u32, tcp, 20)
                == 0
        }
    }

    /// False if the listener has `SO_RCVBUF` or `TCP_WINDOW_CLAMP`, or if that cannot be read.
    #[inline(always)]
    pub fn has_usual_scale(&self, scratch: &mut u64) -> bool {
        let address = self.address(scratch);
        let is_unlocked = |locks: u8| u64::from(locks) & setting!(listener.buffer_lock) == 0;
        on!(listener.window_clamp)
            && probe::<u32>(address, setting!(listener.window_clamp)) == Some(0)
            && probe(address, setting!(listener.locks)).is_some_and(is_unlocked)
    }

    /// The sequence number of a half-open connection's SYN-ACK, if it can be read.
    #[inline(always)]
    pub fn sent_sequence(&self, scratch: &mut u64) -> Option<u32> {
        on!(listener.sent_sequence)
            .then(|| probe(self.address(scratch), setting!(listener.sent_sequence)))?
    }

    /// The verifier allows no arithmetic on a socket pointer. A round trip through a map, at
    /// `scratch`, turns the pointer into a plain number.
    #[inline(always)]
    fn address(&self, scratch: &mut u64) -> u64 {
        // SAFETY: a mutable reference is valid for writes.
        unsafe { core::ptr::write_volatile(scratch, self.socket as u64) };
        let address = reload(scratch);
        *scratch = 0;
        address
    }
}

impl Drop for Socket {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the reference came from a lookup, and is released once.
        unsafe { bpf_sk_release(self.socket.cast()) };
    }
}
