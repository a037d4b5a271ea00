//! Attaches and pins the tracepoint programs. If one fails, only its metrics are missing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aya::programs::BtfTracePoint;
use aya::programs::links::FdLink;
use aya::{Btf, Ebpf};
use xdpd_abi::settings::{Settings, TraceSettings};

use super::kernel::Kernel;
use super::loader::refusal;
use super::offsets::{self, KERNEL_BTF};
use crate::maps::bindings::Bindings;
use crate::maps::pins;
use xdpd_policy::error::{Context, Result, error};

const TRACEPOINTS: [&str; 6] = [
    "xdp_bulk_tx",
    "xdp_cpumap_enqueue",
    "xdp_cpumap_kthread",
    "xdp_devmap_xmit",
    "xdp_exception",
    "xdp_redirect_err",
];

/// Each tracepoint's name, with the error if it could not be attached.
pub type Tracepoints = BTreeMap<&'static str, Option<String>>;

/// Attaches the programs that are not pinned. Pinned ones keep running, so each event counts once.
pub fn attach(kernel: &Kernel) -> Tracepoints {
    let pin = |name: &str| kernel.pins.ledger().join(name);
    let mut all: Tracepoints = TRACEPOINTS.map(|name| (name, None)).into();
    if TRACEPOINTS.iter().all(|name| pin(name).exists()) {
        return all;
    }
    let mut prepared = prepare(kernel, &Bindings::default());
    for (name, problem) in all.iter_mut().filter(|(name, _)| !pin(name).exists()) {
        let attached = match &mut prepared {
            Ok((object, btf)) => attach_one(object, btf, (name, name), pin(name)),
            Err(cause) => Err(cause.clone()),
        };
        *problem = attached.err().map(|cause| cause.message);
    }
    all
}

pub fn prepare(kernel: &Kernel, maps: &Bindings) -> Result<(Ebpf, Btf)> {
    let mut trace = TraceSettings {
        cpumap_id: kernel.ledger.cpus.id,
        netns_inode: xdpd_host::namespace_inode()?,
        ..TraceSettings::default()
    };
    offsets::of_tracepoints(&mut trace)?;
    let btf = Btf::from_sys_fs().context(format_args!("cannot read {KERNEL_BTF}"))?;
    let settings = Settings { trace, ..Settings::default() };
    Ok((kernel.loader.object(&settings, maps)?, btf))
}

pub fn attach_one(
    object: &mut Ebpf,
    btf: &Btf,
    (name, tracepoint): (&str, &str),
    pin: PathBuf,
) -> Result<()> {
    let program = object.program_mut(name).ok_or(error!(Failed, "the object lacks it"))?;
    let program: &mut BtfTracePoint = program.try_into().context("it is of another type")?;
    program.load(tracepoint, btf).map_err(refusal)?;
    // Pin the program too, for `profile` to read its run time. Opening by id needs `CAP_SYS_ADMIN`.
    let own_pin = pins::with_suffix(&pin, "program");
    pins::remove(&own_pin)?;
    program.pin(own_pin).context("cannot pin the program")?;
    let link = program.attach().and_then(|id| program.take_link(id)).context("cannot attach")?;
    FdLink::from(link).pin(pin).map(drop).context("cannot pin the link")
}
