//! Attaches to new devices during a switch: in native mode where that is safe, else in generic.

use xdpd_policy::error::{Context, Result, bail, shell_word};
use xdpd_policy::{DeviceName, Mode};

use super::goal::Goal;
use super::links::{self, Link, Role};
use super::switch::Switch;
use crate::load::kernel::Kernel;
use crate::maps::pins;
use xdpd_host::{Device, Fallback, preemption};

impl Switch<'_> {
    /// Attaches to each named device that has no link. `freed` lists xdpd's own programs that have
    /// just been detached, and that the host snapshot therefore still shows.
    pub(super) fn create_links(&mut self, names: &[DeviceName], freed: &[u32]) -> Result<()> {
        let Goal { policy, host, required, .. } = *self.target.goal;
        for name in names {
            if self.links.contains_key(name) {
                continue;
            }
            let device = host.ethernet(name).and_then(|device| {
                let twin = self.links.keys().find(|other| host.is_same_device(other, name));
                if let Some(other) = twin {
                    bail!(Refused, "it is {other} by another name; keep one of them");
                }
                check_no_other_program(device, freed).map(|()| device)
            });
            let attached = match (policy.interfaces.get(name), device) {
                (Some(interface), device) => {
                    device.and_then(|device| self.attach(name, device, interface.mode()))
                }
                (None, Ok(device)) => self.attach(name, device, Mode::Native),
                // The device needs a program only in order to transmit, and anyone's will do.
                (None, Err(_)) => continue,
            };
            match attached {
                Ok(link) => {
                    let needs_checking = link.generic && required.contains(name);
                    self.links.insert(name.clone(), link);
                    self.progress.created.push(name.clone());
                    if needs_checking {
                        policy.check_marks_in_generic_mode(name)?;
                    }
                }
                Err(cause) if required.contains(name) => return Err(cause),
                Err(cause) if policy.interfaces.contains_key(name) => {
                    self.progress.unattached.insert(name.clone(), cause.message);
                }
                Err(cause) => {
                    let problem = format!("{name} cannot transmit without a program: {cause}");
                    self.progress.problems.push(problem);
                }
            }
        }
        Ok(())
    }

    fn attach(&mut self, name: &DeviceName, device: &Device, mode: Mode) -> Result<Link> {
        preemption::require_exclusive_cpus()
            .map_err(|cause| cause.prefixed(format!("cannot attach to {name}")))?;
        let Goal { host, last_runs, .. } = *self.target.goal;
        let mut fallback = last_runs.awaited(name, host, device);
        if mode == Mode::Native
            && let Some(obstacle) = fallback.take().and_then(|reason| reason.obstacle(host, device))
        {
            bail!(Refused, "a native program could keep {name} off the network: {obstacle}");
        }
        let (kernel, to) = (self.target.kernel, (self.target.destination)(name)?);
        let counter_slot = to.as_ref().map(|to| to.counter_slot);
        if to.is_some() {
            kernel.pins.open_map_at(&kernel.pins.sockets_of(name), xdpd_abi::maps::SOCKETS)?;
        }
        let lease = kernel.dispatch.lease_link()?;
        // List the slot for cleanup in case attaching fails. A successful link's lease keeps it.
        self.progress.released.push(lease.clone());
        self.progress.touched.insert(device.index);
        let role =
            self.target.point(&lease, &Role::PassThrough, to).context("cannot set up a link")?;
        let create = |generic| {
            let entry = kernel.dispatch.load_entry(&kernel.loader, &lease, generic)?;
            self.target
                .register(&entry, generic, counter_slot)
                .context("cannot register the program")?;
            let pin = kernel.pins.links().join(pins::pin_name(name));
            Result::Ok(Link::create(pin, device, generic, entry))
        };
        let mut generic = mode == Mode::Generic || fallback.is_some();
        let mut link = create(generic)?;
        if let Err(cause) = &link
            && (mode, generic) == (Mode::Auto, false)
            && links::is_driver_refusal(cause)
        {
            let hidden = || Fallback::hidden(host.shape(device), host.hidden_cause(device, cause));
            (generic, fallback) = (true, host.obstacles(device).is_empty().then(hidden));
            link = create(generic)?;
        }
        let mut link = link.map_err(|cause| links::explain(host, device, generic, &cause))?;
        (link.role, link.counter_slot, link.fallback) = (role, counter_slot, fallback);
        link.resets = host.resets(device);
        Ok(link)
    }

    /// Some drivers drop their program in a reset while the kernel still lists it. This atomically
    /// attaches a fresh copy, since the kernel would not pass the same program to the driver again.
    /// Returns false if the driver refuses.
    pub(super) fn restore_after_reset(&mut self, name: &DeviceName) -> Result<bool> {
        let (Kernel { dispatch, loader, .. }, host) = (self.target.kernel, self.target.goal.host);
        let Some((link, device)) = self.links.get_mut(name).zip(host.device(name)) else {
            return Ok(true);
        };
        if !link.may_have_been_reset(host, device) {
            return Ok(true);
        }
        let entry = dispatch.load_replacement(loader, &link.entry)?;
        self.progress.touched.insert(device.index);
        let registered = self.target.register(&entry, false, link.counter_slot);
        registered.context("cannot register the program")?;
        link.resets = host.resets(device);
        Ok(link.replace(entry).is_ok())
    }
}

fn check_no_other_program(device: &Device, freed: &[u32]) -> Result<()> {
    let Some(id) = device.program.filter(|id| !freed.contains(id)) else { return Ok(()) };
    let (name, word) = (&device.name, shell_word(&device.name));
    let mode = if device.program_is_generic { "xdpgeneric" } else { "xdp" };
    bail!(
        Refused,
        "{name} already has someone else's XDP program (id {id}); \
         stop what loaded it, or run `ip link set dev {word} {mode} off`. \
         The action program:NAME lets it run behind xdpd"
    )
}
