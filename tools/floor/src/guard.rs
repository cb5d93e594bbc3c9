//! What the safe floor has beyond the floor: the least that verbs and the NICs demand of any provider.

use crate::memory::{Ring, opaque};
use ferroce_verbs_abi::{ibv_qp_cap, ibv_sge};
use std::hint::cold_path;
use std::sync::atomic::{Ordering, compiler_fence};

/// The owner's half of a lock that is biased to one thread. The other half is never timed, so there is none.
#[derive(Default)]
pub struct Lock {
    owner: usize,
    /// The flag is a whole word, because some CPUs take longer to store a byte.
    is_held: u32,
}

impl Lock {
    #[inline(always)]
    pub unsafe fn enter<const SAFE: bool>(&mut self) {
        if SAFE {
            let thread: usize;
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("mov {}, fs:0", out(reg) thread, options(nostack, nomem, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) thread, options(nostack, nomem, preserves_flags));
            self.is_held = 1;
            compiler_fence(Ordering::SeqCst);
            if self.owner != thread {
                cold_path();
                self.owner = opaque(thread);
            }
        }
    }

    #[inline(always)]
    pub fn leave<const SAFE: bool>(&mut self) {
        if SAFE {
            compiler_fence(Ordering::Release);
            self.is_held = 0;
        }
    }
}

/// A work queue's lock and limits.
pub struct QueueChecks {
    pub lock: Lock,
    /// The producer index up to which the ring is known to have room.
    limit: u32,
    sges: u32,
    inline: u32,
}

impl QueueChecks {
    /// Makes the checks of a send queue and of a receive queue.
    pub fn pair(sizes: &ibv_qp_cap, rings: [&Ring; 2]) -> [Self; 2] {
        [(sizes.max_send_sge, rings[0]), (sizes.max_recv_sge, rings[1])].map(|(sges, ring)| Self {
            lock: Lock::default(),
            limit: ring.head,
            sges,
            inline: sizes.max_inline_data,
        })
    }

    /// Whether a request at `head` would overwrite none that is in flight.
    #[inline(always)]
    pub fn has_room(&mut self, ring: &Ring, head: u32) -> bool {
        let is_before = |limit: u32| (head.wrapping_sub(limit) as i32) < 0;
        is_before(self.limit) || {
            cold_path();
            self.limit = ring.retired.wrapping_add(ring.mask + 1);
            is_before(self.limit)
        }
    }

    /// Whether a request's only piece fits a WQE. No NIC takes an SGE of length zero for an empty one.
    #[inline(always)]
    pub fn takes(&self, piece: &ibv_sge, inline: bool) -> bool {
        if inline { piece.length <= self.inline } else { piece.length != 0 }
    }

    /// Whether a WQE has room for this many SGEs. Their lengths are not tested, since a provider might get that for free.
    #[inline(always)]
    pub fn takes_count(&self, pieces: &[ibv_sge]) -> bool {
        pieces.len() <= self.sges as usize
    }
}

/// Traps at a request that a provider would refuse or hand to a slower path. Calling `abort` would cost registers.
#[inline(always)]
pub fn demand(holds: bool) {
    if !holds {
        cold_path();
        // SAFETY: the instruction only traps.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("ud2", options(noreturn, nomem, nostack));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("udf #0", options(noreturn, nomem, nostack));
        }
    }
}
