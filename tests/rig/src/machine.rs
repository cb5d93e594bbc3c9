//! The emulated machine of this process, and a look at what its devices are given.

use std::sync::{LazyLock, Mutex};

use ferroce_emulator::fabric::Settings;
use ferroce_emulator::fabric::network::PortShape;
use ferroce_emulator::hold;
use ferroce_emulator::linux::ProcessMemory;
use ferroce_emulator::linux::Touched;
use ferroce_emulator::linux::uverbs::Bundle;
use ferroce_emulator::trace::{self, Observer};
use ferroce_emulator::{Kernel, model};
use ferroce_kernel_abi::uverbs::{UVERBS_METHOD_INVOKE_WRITE, UVERBS_OBJECT_DEVICE};

/// The kernel behind this process's C library. Its devices are added as tests ask for them.
pub static KERNEL: LazyLock<&Kernel> = LazyLock::new(|| {
    let kernel = Kernel::create(Settings::default()).unwrap();
    kernel.install();
    // SAFETY: it leaves the outputs of commands where they are, and within their capacity.
    unsafe { trace::observe(&*SPY) };
    kernel
});

/// What a device's port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Link {
    Roce,
    InfiniBand,
    InfiniBandWithGrh,
}

/// Adds a device, unless there is one of this name.
pub fn plug_in(name: &str, model: &str, link: Link) {
    let mut machine = KERNEL.lock().unwrap();
    let mut fabric = machine.topology();
    if fabric.device_named(name).is_ok() {
        return;
    }
    let device = fabric.add_bare_device(model::find(model).unwrap()).unwrap();
    let (infiniband, grh_required) = (link != Link::Roce, link == Link::InfiniBandWithGrh);
    let netdev = fabric.add_port(device, &PortShape { infiniband, grh_required, ..Default::default() });
    fabric.add_loopback_addresses(netdev.unwrap()).unwrap();
    fabric.rename_device(device, name).unwrap();
    fabric.update_gids();
}

pub(crate) fn memory() -> ProcessMemory {
    KERNEL.lock().unwrap().user_memory().unwrap()
}

/// Reads memory as the device does.
pub fn peek(address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    memory().read(address, &mut bytes).unwrap();
    bytes
}

/// Writes memory as the device does.
///
/// # Safety
/// The range is in a ring, a doorbell record or a register, which the device may write at any time.
pub unsafe fn poke(address: u64, bytes: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { memory().write(address, bytes) }.unwrap();
}

/// Changes the kernel's answer to a command before the provider sees it.
pub(crate) type Tampering = Box<dyn FnMut(&mut Bundle) + Send>;

/// Flips bits of a byte.
///
/// # Safety
/// As for [`poke`].
pub unsafe fn spoil(address: u64, bits: u8) {
    // SAFETY: the caller's promise.
    unsafe { poke(address, &[peek(address, 1)[0] ^ bits]) };
}

/// Watches the emulator.
#[derive(Default)]
pub struct Spy {
    /// What the emulator has complained of.
    pub faults: Mutex<Vec<String>>,
    /// How many commands the kernel has had in their `write` form.
    pub writes: Mutex<u64>,
    /// Gets each answer before the provider does.
    pub(crate) answers: Mutex<Option<Tampering>>,
    /// Runs once, when a call into the provider has returned and before the device looks at its rings.
    pub on_return: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

/// This process's observer.
pub static SPY: LazyLock<Spy> = LazyLock::new(Spy::default);

impl Observer for Spy {
    fn answering(&self, bundle: &mut Bundle) {
        hold(&self.answers).iter_mut().for_each(|tamper| tamper(bundle));
    }

    fn returned(&self, _: Touched) {
        let step = hold(&self.on_return).take();
        step.into_iter().for_each(|step| step());
    }

    fn command(&self, bundle: &Bundle, _: ferroce_emulator::Result<()>) {
        let id = (bundle.object, bundle.method);
        *hold(&self.writes) += u64::from(id == (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE));
    }

    fn fault(&self, message: &str) {
        hold(&self.faults).push(message.into());
    }
}
