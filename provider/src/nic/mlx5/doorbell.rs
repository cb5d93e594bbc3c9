//! Ringing a send doorbell.

use crate::hw::{QueueLock, Ring, align_function};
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
    /// Tells the NIC of the WQEs up to the one at `offset`. If that is the only new one, `bytes` is its size, and else zero.
    #[inline(always)]
    pub fn ring(&self, ring: &Ring, offset: u32, bytes: u32) {
        if !self.needs_lock {
            return self.write(ring, offset, bytes);
        }
        match self.lock.lock_if_owner() {
            Some(_guard) => self.write(ring, offset, bytes),
            None => self.ring_without_bias(ring, offset, bytes),
        }
    }

    #[inline(never)]
    fn ring_without_bias(&self, ring: &Ring, offset: u32, bytes: u32) {
        align_function();
        let _guard = self.lock.lock_and_count();
        self.write(ring, offset, bytes);
    }

    /// A lone WQE that fits goes through BlueFlame, so that the NIC need not fetch it.
    #[inline(always)]
    fn write(&self, ring: &Ring, offset: u32, bytes: u32) {
        let first = ring.entry(offset);
        if self.register.takes(bytes) {
            self.register.write_wqe(first.segments(), ring, offset, bytes);
        } else {
            self.register.write_doorbell(first.load(0));
        }
    }
}
