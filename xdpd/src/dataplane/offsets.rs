//! Finds where the running kernel keeps the fields that the tracepoint programs read.

use btf_rs::{Btf, Type};
use xdpd_abi::settings::TraceSettings;

use xdpd_policy::error::{Context, Result, error};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// Fills in the offsets.
pub fn of_kernel(settings: &mut TraceSettings) -> Result<()> {
    let btf = Btf::from_file(KERNEL_BTF).context(format_args!("cannot read {KERNEL_BTF}"))?;
    let offset = |name: &str, path: &[&str]| {
        let types = btf.resolve_types_by_name(name).unwrap_or_default();
        let found = types.into_iter().find_map(|outer| offset_in(&btf, outer, path));
        found.ok_or_else(|| error!(Failed, "the kernel has no {name}.{}", path.join(".")))
    };
    settings.device_index = offset("net_device", &["ifindex"])?;
    settings.device_net = offset("net_device", &["nd_net", "net"])?;
    settings.net_inode = offset("net", &["ns", "inum"])?;
    settings.program_aux = offset("bpf_prog", &["aux"])?;
    settings.aux_id = offset("bpf_prog_aux", &["id"])?;
    Ok(())
}

/// Looks through typedefs, and into members that have no name.
fn offset_in(btf: &Btf, outer: Type, path: &[&str]) -> Option<u32> {
    let Some((wanted, rest)) = path.split_first() else { return Some(0) };
    match outer {
        Type::Struct(record) | Type::Union(record) => record.members.iter().find_map(|member| {
            let name = btf.resolve_name(member).unwrap_or_default();
            let path = if name == *wanted { rest } else { name.is_empty().then_some(path)? };
            Some(
                member.bit_offset() / 8
                    + offset_in(btf, btf.resolve_chained_type(member).ok()?, path)?,
            )
        }),
        Type::Typedef(alias) => offset_in(btf, btf.resolve_chained_type(&alias).ok()?, path),
        _ => None,
    }
}
