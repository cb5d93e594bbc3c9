//! A send doorbell.

use crate::hw::{QueueLock, Ring};
use crate::nic::connectx::BlueFlame;

/// A send doorbell.
#[repr(C)]
pub struct Doorbell {
    pub register: BlueFlame,
    /// Several QPs take turns at the register's halves. Otherwise a QP's own lock guards it, or it has no halves.
    pub needs_lock: bool,
    /// The UAR's index, by which the kernel ties a queue to it.
    pub uar: u32,
    pub lock: QueueLock<()>,
}

impl Doorbell {
    /// Tells the NIC of the WQEs up to the one at `offset`. If that is the only new one, `bytes` is its size, and else
    /// zero. A lone WQE that fits goes through BlueFlame, so that the NIC need not fetch it.
    #[inline(always)]
    pub fn write(&self, ring: &Ring, offset: u32, bytes: u32) {
        let first = ring.entry(offset);
        if self.register.takes(bytes) {
            self.register.write_wqe(first.segments(), ring, offset, bytes);
        } else {
            self.register.write_doorbell(first.load(0));
        }
    }
}
