//! Finds the offsets of the kernel's fields that tracepoints, `route`, `state` and cookies read.

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use btf_rs::{Btf, Type};
use xdpd_abi::settings::{IpsecSettings, ListenerSettings, TraceSettings};

use xdpd_policy::error::{Context, Result, error};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

const SOCK_RCVBUF_LOCK: u32 = 2;

struct Layouts(Btf);

impl Layouts {
    fn read() -> Result<Self> {
        Btf::from_file(KERNEL_BTF).map(Self).context(format_args!("cannot read {KERNEL_BTF}"))
    }

    fn offset(&self, name: &str, path: &[&str]) -> Result<u32> {
        self.bit_offset(name, path).map(|bits| bits / 8)
    }

    fn bit_offset(&self, name: &str, path: &[&str]) -> Result<u32> {
        let types = self.0.resolve_types_by_name(name).unwrap_or_default();
        let found = types.into_iter().find_map(|outer| offset_in(&self.0, outer, path));
        found.ok_or_else(|| error!(Failed, "the kernel has no {name}.{}", path.join(".")))
    }
}

/// Fills in the offsets that the tracepoint programs need.
pub fn of_tracepoints(settings: &mut TraceSettings) -> Result<()> {
    let kernel = Layouts::read()?;
    settings.device_index = kernel.offset("net_device", &["ifindex"])?;
    settings.device_net = kernel.offset("net_device", &["nd_net", "net"])?;
    settings.net_inode = kernel.offset("net", &["ns", "inum"])?;
    settings.program_aux = kernel.offset("bpf_prog", &["aux"])?;
    settings.aux_id = kernel.offset("bpf_prog_aux", &["id"])?;
    Ok(())
}

pub fn of_ipsec() -> Result<IpsecSettings> {
    let kernel = Layouts::read()?;
    if kernel.offset("net", &["ns"]).is_ok() && kernel.offset("net", &["xfrm"]).is_err() {
        return Ok(IpsecSettings { is_absent: 1, ..IpsecSettings::default() });
    }
    check_readable()?;
    Ok(IpsecSettings {
        is_absent: 0,
        buffer_queue: kernel.offset("xdp_buff", &["rxq"])?,
        queue_device: kernel.offset("xdp_rxq_info", &["dev"])?,
        device_net: kernel.offset("net_device", &["nd_net", "net"])?,
        net_counts: kernel.offset("net", &["xfrm", "policy_count"])?,
        net_defaults: kernel.offset("net", &["xfrm", "policy_default"])?,
    })
}

pub fn of_listener() -> Result<ListenerSettings> {
    check_readable()?;
    let kernel = Layouts::read()?;
    let locks = kernel.bit_offset("sock", &["sk_userlocks"])?;
    Ok(ListenerSettings {
        window_clamp: kernel.offset("tcp_sock", &["window_clamp"])?,
        locks: locks / 8,
        buffer_lock: SOCK_RCVBUF_LOCK << (locks % 8),
        sent_sequence: kernel.offset("tcp_request_sock", &["snt_isn"])?,
    })
}

fn check_readable() -> Result<()> {
    match is_helper_supported(ProgramType::Xdp, BpfHelper::BPF_FUNC_probe_read_kernel) {
        Ok(true) => Ok(()),
        _ => Err(error!(Refused, "the kernel is locked down against reading its memory")),
    }
}

/// Returns a nested member's offset in bits. Looks through typedefs and anonymous members.
fn offset_in(btf: &Btf, outer: Type, path: &[&str]) -> Option<u32> {
    let Some((wanted, rest)) = path.split_first() else { return Some(0) };
    match outer {
        Type::Struct(record) | Type::Union(record) => record.members.iter().find_map(|member| {
            let name = btf.resolve_name(member).unwrap_or_default();
            let path = if name == *wanted { rest } else { name.is_empty().then_some(path)? };
            let inner = btf.resolve_chained_type(member).ok()?;
            Some(member.bit_offset() + offset_in(btf, inner, path)?)
        }),
        Type::Typedef(alias) => offset_in(btf, btf.resolve_chained_type(&alias).ok()?, path),
        _ => None,
    }
}
