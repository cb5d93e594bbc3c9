//! Lets a test see what the device is given.

use std::sync::OnceLock;

use super::Touched;
use crate::Result;
use crate::linux::uverbs::Bundle;

/// Sees the device's input. It may be called with the fabric locked, so it must not use the device.
#[allow(unused_variables)]
pub trait Observer: Sync {
    /// A kernel command has succeeded, and the program is about to get what the bundle's outputs then hold.
    fn answering(&self, bundle: &mut Bundle) {}
    /// A kernel command has finished.
    fn command(&self, bundle: &Bundle, result: Result<()>) {}
    /// The provider has mapped device pages at `address`. The device sees them at `device_view`.
    fn mapped(&self, offset: u64, address: u64, device_view: u64, length: usize) {}
    /// A call into the provider has returned, and the device is about to look for its doorbell.
    fn returned(&self, touched: Touched) {}
    /// The device has finished with a send WQE.
    fn send_wqe(&self, qpn: u32, index: u32, bytes: &[u8]) {}
    /// The device has consumed a receive WQE on behalf of this QP.
    fn receive_wqe(&self, qpn: u32, index: u32, bytes: &[u8]) {}
    /// The emulator has reported a fault.
    fn fault(&self, message: &str) {}
}

static OBSERVER: OnceLock<&'static dyn Observer> = OnceLock::new();

/// Sets the process's observer. Only the first call has an effect.
///
/// # Safety
/// [`Observer::answering`] must not move an output, or make it longer than its capacity.
pub unsafe fn observe(observer: &'static dyn Observer) {
    OBSERVER.get_or_init(|| observer);
    crate::report::LISTENER.get_or_init(|| |message| tell(|observer| observer.fault(message)));
}

pub(crate) fn tell(news: impl FnOnce(&dyn Observer)) {
    if let Some(observer) = OBSERVER.get() {
        news(*observer);
    }
}
