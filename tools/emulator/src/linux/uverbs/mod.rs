//! `/dev/infiniband/uverbsN`: Linux 6.12's uverbs core, for any model.
//!
//! File names in comments are those under Linux's `drivers/infiniband`.

mod address;
mod bundle;
mod cq;
mod device;
mod ioctl;
mod keys;
mod limits;
mod methods;
mod modify_qp;
mod objects;
mod qp;
mod srq;
mod write;
mod xrc;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

pub(super) use bundle::cleared_from;
pub use bundle::{Bundle, Value};
pub(super) use device::port_attributes;
use ferroce_kernel_abi::uverbs::RDMA_VERBS_IOCTL;
pub(super) use ioctl::{Attribute, AttributeType, Method};
pub(super) use modify_qp::{Change, Mask};
pub(super) use objects::Call;
use objects::Objects;
use rustix::time::Timespec;
use zerocopy::IntoBytes;

use crate::device::Dma;
use crate::fabric::{Subject, UserContext};
use crate::linux::descriptors::{File, MapRequest, Status};
use crate::linux::driver::{Driver, module_for};
use crate::linux::memory::ProcessMemory;
use crate::linux::{sysfs, trace};
use crate::{Errno, Kernel, Result, hold, require};

type Handler = fn(&mut Call, &mut dyn Driver) -> Result<()>;

/// Is told the `user_handle` of a new CQ or SRQ, or of a modified QP, with the fabric unlocked.
///
/// The handle is whatever the command named, which for a libibverbs provider is the address of its object.
pub type QueueHook = unsafe fn(&ProcessMemory, Subject, u64);

static QUEUE_HOOK: OnceLock<QueueHook> = OnceLock::new();

/// Sets the process's [`QueueHook`]. Only the first call has an effect.
///
/// # Safety
/// The hook must be sound for the handle of any command that this process gives.
pub unsafe fn set_queue_hook(hook: QueueHook) {
    QUEUE_HOOK.get_or_init(|| hook);
}

#[derive(Default)]
struct Context {
    /// There is none before `GET_CONTEXT`.
    driver: Option<Box<dyn Driver>>,
    objects: Objects,
}

/// An open `/dev/infiniband/uverbsN`.
pub struct UverbsFile {
    kernel: &'static Kernel,
    device: u8,
    /// Its number in [`crate::fabric::State::contexts`].
    number: u32,
    /// Taken only with the fabric locked.
    context: Mutex<Context>,
}

impl UverbsFile {
    pub(super) fn open(kernel: &'static Kernel, device: u8) -> Result<Self> {
        let mut machine = kernel.lock()?;
        machine.activate()?;
        kernel.has_srq_doorbells.fetch_or(machine.fabric.device(device).model().has_srq_doorbell(), Relaxed);
        kernel.reads_ahead.store(machine.fabric.settings.read_ahead, Relaxed);
        let me = machine.me;
        let number = machine.fabric.contexts.insert(me, UserContext { device })?;
        Ok(Self { kernel, device, number, context: Mutex::default() })
    }

    /// The index of its device.
    pub fn device(&self) -> u8 {
        self.device
    }

    /// Runs `body` as a command of this file.
    fn call<T>(&self, body: impl FnOnce(&mut Call, &mut Option<Box<dyn Driver>>) -> Result<T>) -> Result<T> {
        let mut machine = self.kernel.lock()?;
        // A forked child may use the context that it inherited.
        machine.activate()?;
        // A card would have seen the doorbells that were rung before this command.
        machine.run_direct_queues();
        require(machine.fabric.device(self.device).present, Errno::IO)?;
        let (mut bundle, mut context) = (Bundle::default(), hold(&self.context));
        let Context { driver, objects } = &mut *context;
        body(&mut Call::new(&mut machine, self.device, &mut bundle, objects), driver)
    }

    /// Brings the clock that programs read from a BAR page up to date.
    pub fn tick(&self) {
        let _ = self.call(|_, driver| driver.as_mut().map(|driver| driver.tick()).ok_or(Errno::INVAL));
    }

    /// Runs a command, and again after a pause for as long as it answers ERESTART.
    ///
    /// # Safety
    /// The command must meet the terms of [`File::write`].
    unsafe fn command(
        &self,
        read: impl Fn(&mut Call, &ProcessMemory) -> Result<Option<ioctl::Request>>,
    ) -> Result<()> {
        const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };
        loop {
            // SAFETY: the caller vouches for the command.
            match unsafe { self.try_command(&read) } {
                Err(Errno::RESTART) => drop(rustix::thread::nanosleep(&PAUSE)),
                outcome => return outcome,
            }
        }
    }

    /// Runs one command, which `read` takes from the program.
    ///
    /// # Safety
    /// The command must meet the terms of [`File::write`].
    unsafe fn try_command(
        &self,
        read: impl FnOnce(&mut Call, &ProcessMemory) -> Result<Option<ioctl::Request>>,
    ) -> Result<()> {
        let (user, queue) = self.call(|call, driver| {
            let user = call.machine.user_memory()?;
            let result = read(call, &user).and_then(|request| {
                if write::opens_context(call.arguments)? {
                    require(driver.is_none(), Errno::INVAL)?;
                    *driver = Some((module_for(call.model()).open)(call)?);
                }
                let handler = request.as_ref().map_or(write::invoke as Handler, |request| request.handler);
                handler(call, driver.as_deref_mut().ok_or(Errno::INVAL)?)?;
                trace::tell(|observer| observer.answering(call.arguments));
                let changed =
                    request.map_or(Vec::new(), |request| request.changed_attributes(call.arguments));
                let attributes = changed.iter().map(|(address, attribute)| (*address, attribute.as_bytes()));
                // SAFETY: these are the command's outputs and its own list of attributes.
                unsafe { user.write_in_order(&outputs(call.arguments).chain(attributes).collect::<Vec<_>>()) }
            });
            trace::tell(|observer| observer.command(call.arguments, result));
            result.map(|()| (user, call.touched_queue))
        })?;
        if let (Some(hook), Some((subject, user_handle))) = (QUEUE_HOOK.get(), queue) {
            // SAFETY: whoever set the hook vouches for it.
            unsafe { hook(&user, subject, user_handle) };
        }
        Ok(())
    }
}

/// What a command has written to its outputs, with their addresses.
fn outputs(bundle: &Bundle) -> impl Iterator<Item = (u64, &[u8])> {
    bundle.attributes.iter().filter_map(|(_, value)| match value {
        Value::Output { address, written: Some(bytes), .. } => Some((*address, &bytes[..])),
        _ => None,
    })
}

impl File for UverbsFile {
    unsafe fn write(&self, buffer: u64, length: usize) -> Result<usize> {
        let read =
            |call: &mut Call, user: &_| write::read(call.arguments, user, buffer, length).map(|()| None);
        // SAFETY: the caller vouches for the command.
        unsafe { self.command(read) }.map(|()| length)
    }

    unsafe fn ioctl(&self, request: u32, argument: u64) -> Option<Result<()>> {
        let read = |call: &mut Call, user: &_| {
            let (model, linux) = (call.model(), call.linux());
            ioctl::Request::read(call.arguments, user, argument, model, linux).map(Some)
        };
        // SAFETY: the caller vouches for the command.
        (request == RDMA_VERBS_IOCTL).then(|| unsafe { self.command(read) })
    }

    unsafe fn mmap(&self, request: MapRequest) -> Result<u64> {
        require(
            request.length > 0 && request.offset.is_multiple_of(rustix::param::page_size() as u64),
            Errno::INVAL,
        )?;
        self.call(|call, driver| {
            let pages = driver.as_mut().ok_or(Errno::INVAL)?.mmap(call, &request)?;
            // `rdma_user_mmap_io` in core/ib_core_uverbs.c.
            require(request.flags.contains(rustix::mm::MapFlags::SHARED), Errno::INVAL)?;
            // SAFETY: the caller vouches for the address.
            let address = unsafe { pages.map(request) }?;
            trace::tell(|observer| observer.mapped(request.offset, address, pages.address(), request.length));
            Ok(address)
        })
    }

    fn status(&self) -> Option<Status> {
        let device = sysfs::uverbs_number(self.device);
        Some(Status { mode: libc::S_IFCHR | 0o666, device, inode: device })
    }
}

impl Drop for UverbsFile {
    fn drop(&mut self) {
        let Ok(mut machine) = self.kernel.lock() else { return };
        // A forked child leaves it to its parent.
        if machine.fabric.contexts.owner(self.number) == Some(machine.me) {
            machine.fabric.contexts.remove(self.number);
        }
        let Context { driver, mut objects } = std::mem::take(&mut *hold(&self.context));
        if let Some(mut driver) = driver {
            Call::new(&mut machine, self.device, &mut Bundle::default(), &mut objects)
                .destroy_all(&mut *driver);
        }
    }
}
