//! `/dev/infiniband/uverbsN`: Linux 6.12's uverbs core, for any model.
//!
//! File names in comments are those under Linux's `drivers/infiniband`.

mod address;
mod bundle;
mod cq;
mod device;
mod ioctl;
mod keys;
mod methods;
mod modify_qp;
mod objects;
mod qp;
mod srq;
mod write;
mod xrc;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

pub use bundle::{Bundle, Value, cleared_from};
pub use device::port_attributes;
use ferroce_kernel_abi::uverbs::RDMA_VERBS_IOCTL;
pub use ioctl::{Attribute, Method, Shape};
pub use modify_qp::{Change, Mask};
pub use objects::{Call, Object, Objects};

use crate::fabric::Subject;
use crate::kernel::descriptors::{File, MapRequest, Status};
use crate::kernel::{hold, sysfs};
use crate::memory::Memory;
use crate::model::Driver;
use crate::{Errno, Kernel, Result, require, trace};

type Handler = fn(&mut Call, &mut dyn Driver) -> Result<()>;

/// Is told the `user_handle` of a new CQ or SRQ, or of a modified QP, with the fabric unlocked.
pub type QueueHook = fn(&Memory, Subject, u64);

static QUEUE_HOOK: OnceLock<QueueHook> = OnceLock::new();

/// Sets the process's [`QueueHook`]. Only the first call has an effect.
pub fn set_queue_hook(hook: QueueHook) {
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
    /// Taken only with the fabric locked.
    context: Mutex<Context>,
}

impl UverbsFile {
    pub(crate) fn open(kernel: &'static Kernel, device: u8) -> Result<Self> {
        let mut machine = kernel.lock()?;
        machine.activate()?;
        kernel
            .receive_doorbells
            .fetch_or(machine.fabric.device(device).model().rings_for_receives(), Relaxed);
        kernel.reads_ahead.store(machine.fabric.settings.read_ahead, Relaxed);
        Ok(Self { kernel, device, context: Mutex::default() })
    }

    /// The index of its device.
    pub fn device(&self) -> u8 {
        self.device
    }

    /// Runs `body` as a command of this file. Other kernel parts, such as rdma_cm, use it too.
    pub fn call<T>(
        &self,
        body: impl FnOnce(&mut Call, &mut Option<Box<dyn Driver>>) -> Result<T>,
    ) -> Result<T> {
        let mut machine = self.kernel.lock()?;
        // A forked child may use the context that it inherited.
        machine.activate()?;
        require(machine.fabric.device(self.device).present, Errno::IO)?;
        let (mut bundle, mut context) = (Bundle::default(), hold(&self.context));
        let Context { driver, objects } = &mut *context;
        body(&mut Call::new(&mut machine, self.device, &mut bundle, objects), driver)
    }

    /// Brings the clock that programs read from a BAR page up to date.
    pub fn tick(&self) {
        let _ = self.call(|_, driver| driver.as_mut().map(|driver| driver.tick()).ok_or(Errno::INVAL));
    }

    /// Runs one command, which `read` takes from the program.
    fn command(&self, read: impl FnOnce(&mut Call, &Memory) -> Result<Option<ioctl::Request>>) -> Result<()> {
        let (user, queue) = self.call(|call, driver| {
            let user = call.machine.user_memory()?;
            let result = read(call, &user).and_then(|request| {
                if write::opens_context(call.arguments)? {
                    require(driver.is_none(), Errno::INVAL)?;
                    *driver = Some(call.model().open(call)?);
                }
                let handler = request.as_ref().map_or(write::invoke as Handler, |request| request.handler);
                handler(call, driver.as_deref_mut().ok_or(Errno::INVAL)?)?;
                trace::tell(|observer| observer.answering(call.arguments));
                copy_out(call.arguments, &user)?;
                request.map_or(Ok(()), |request| request.finish(call.arguments, &user))
            });
            trace::tell(|observer| observer.command(call.arguments, result));
            result.map(|()| (user, call.touched_queue))
        })?;
        if let (Some(hook), Some((subject, user_handle))) = (QUEUE_HOOK.get(), queue) {
            hook(&user, subject, user_handle);
        }
        Ok(())
    }
}

fn copy_out(bundle: &Bundle, user: &Memory) -> Result<()> {
    let outputs = bundle.attributes.iter().filter_map(|(_, value)| match value {
        Value::Output { address, written: Some(bytes), .. } => Some((*address, &bytes[..])),
        _ => None,
    });
    user.write_in_order(&outputs.collect::<Vec<_>>())
}

impl File for UverbsFile {
    fn write(&self, buffer: u64, length: usize) -> Result<usize> {
        self.command(|call, user| write::read(call.arguments, user, buffer, length).map(|()| None))
            .map(|()| length)
    }

    fn ioctl(&self, request: u32, argument: u64) -> Option<Result<()>> {
        (request == RDMA_VERBS_IOCTL).then(|| {
            self.command(|call, user| {
                let (model, linux) = (call.model(), call.linux());
                ioctl::Request::read(call.arguments, user, argument, model, linux).map(Some)
            })
        })
    }

    fn mmap(&self, request: MapRequest) -> Result<u64> {
        require(
            request.length > 0 && request.offset.is_multiple_of(rustix::param::page_size() as u64),
            Errno::INVAL,
        )?;
        self.call(|call, driver| {
            let pages = driver.as_mut().ok_or(Errno::INVAL)?.mmap(call, &request)?;
            // `rdma_user_mmap_io` in core/ib_core_uverbs.c.
            require(request.flags.contains(rustix::mm::MapFlags::SHARED), Errno::INVAL)?;
            let address = pages.map(request)?;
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
        let Context { driver, mut objects } = std::mem::take(&mut *hold(&self.context));
        if let Some(mut driver) = driver {
            Call::new(&mut machine, self.device, &mut Bundle::default(), &mut objects)
                .destroy_all(&mut *driver);
        }
    }
}
