//! UAR pages, and the sharing of their BlueFlame registers among QPs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crossbeam_utils::CachePadded;
use ferroce_kernel_abi::mlx5::*;

use crate::device::Device;
use crate::heap;
use crate::hw::{Access, Block, Guard, Mapping, QueueLock, Register, Ring, Segment, align_function, barrier};
use crate::nic::Rung;
use crate::nic::connectx::BlueFlame;
use crate::uverbs::{Kind, Owned};
use crate::{Error, Result};

/// The first QPs of a context get a register each.
pub const DEDICATED: u32 = 4;
/// All later ones share this many.
pub const SHARED: u32 = 12;

pub const SEGMENTS_PER_BLOCK: usize = BLOCK_BYTES / SEGMENT_BYTES;

const UAR: Kind = Kind { object: MLX5_IB_OBJECT_UAR, destroy: MLX5_IB_METHOD_UAR_OBJ_DESTROY };

/// Who may use a register.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    /// One QP, whose lock guards it.
    Dedicated,
    /// Any QPs.
    Shared,
    /// The QPs of one thread domain. Programs do break that promise, so it is locked all the same.
    ThreadDomain,
    /// Everything: the uncached page has no BlueFlame, and its doorbell is one store.
    Uncached,
}

/// A send doorbell.
#[repr(C)]
pub struct Doorbell {
    register: BlueFlame,
    /// The register's [`BlueFlame::sizes`] if it needs no lock of its own, and otherwise zero.
    quick_sizes: usize,
    lock: QueueLock<()>,
    /// The UAR's index, by which the kernel ties a queue to it.
    pub uar: u32,
    /// How many leases there are. It changes under the lock of [`Doorbells::pages`], or falls.
    users: AtomicU32,
}

impl Doorbell {
    /// Tells the NIC of the WQE of `segments` that starts in `first`. If it is the only new one and fits, the NIC gets
    /// all of it through BlueFlame, and need not fetch it.
    #[inline(always)]
    pub fn ring(
        &self,
        ring: &Ring,
        first: Block<64>,
        (segments, alone): (usize, bool),
        unlock: impl FnOnce(),
    ) -> Rung {
        first.prefetch(segments * SEGMENT_BYTES + (BLOCK_BYTES - SEGMENT_BYTES));
        // SAFETY: a quick register has halves, and is that of one QP, whose lock the caller holds.
        unsafe {
            if alone && segments.wrapping_sub(2) < self.quick_sizes {
                self.register.write_whole((first, first.segment_at(0)), segments, |block| ring.after(block));
            } else if self.quick_sizes != 0 {
                self.register.write_head(first);
            } else {
                // A doorbell says only how the WQE starts.
                return self.ring_apart(ring, first, if alone { segments } else { 0 }, unlock);
            }
        }
        unlock();
        Rung(0)
    }

    /// The same for the only new WQE, which has more than a control segment and is all in `first`. BlueFlame gets
    /// it from `copy`, which saves reading it back.
    #[inline(always)]
    pub fn ring_short(
        &self,
        ring: &Ring,
        first: Block<64>,
        copy: [Segment; 4],
        unlock: impl FnOnce(),
    ) -> Rung {
        first.prefetch(BLOCK_BYTES);
        if self.quick_sizes != 0 {
            // SAFETY: the register is that of one QP, whose lock the caller holds.
            unsafe { self.register.write_short(copy) };
        } else if let Some(guard) = self.lock.lock_if_owner() {
            // SAFETY: the guard is the register's. Only one with halves is ever locked, and so has an owner.
            unsafe { self.register.write_short(copy) };
            drop(guard);
            // With an end of its own, the path above needs no jump to a common one.
            unlock();
            return Rung::out_of_line();
        } else {
            // With all of the block just stored, reading it back cannot miss the cache.
            first.set(48, copy[3]);
            return self.ring_without_bias(ring, first, SEGMENTS_PER_BLOCK, unlock);
        }
        unlock();
        Rung(0)
    }

    #[inline(never)]
    fn ring_apart(&self, ring: &Ring, first: Block<64>, segments: usize, unlock: impl FnOnce()) -> Rung {
        align_function();
        match self.lock.lock_if_owner() {
            Some(guard) => self.ring_locked(guard, ring, first, segments, unlock),
            None => self.ring_without_bias(ring, first, segments, unlock),
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_without_bias(
        &self,
        ring: &Ring,
        first: Block<64>,
        segments: usize,
        unlock: impl FnOnce(),
    ) -> Rung {
        let Some(register) = self.register.plain() else {
            return self.ring_locked(self.lock.lock(), ring, first, segments, unlock);
        };
        barrier::write_combining();
        register.write64(first.load(0));
        barrier::write_combining();
        unlock();
        Rung::out_of_line()
    }

    /// The closing barrier comes before the unlock, or the next writer's stores could mix with these.
    #[inline(always)]
    fn ring_locked(
        &self,
        guard: Guard<'_, ()>,
        ring: &Ring,
        first: Block<64>,
        segments: usize,
        unlock: impl FnOnce(),
    ) -> Rung {
        // SAFETY: the guard is that of a register with halves.
        unsafe {
            if self.register.takes(segments) {
                self.register.write_whole((first, first.segment_at(0)), segments, |block| ring.after(block));
            } else {
                self.register.write_head(first);
            }
        }
        drop(guard);
        unlock();
        Rung::out_of_line()
    }
}

/// One use of a doorbell, by a QP or a thread domain.
#[derive(Default)]
pub struct Lease(Option<&'static Doorbell>);

impl Lease {
    fn new(doorbell: &'static Doorbell) -> Self {
        doorbell.users.fetch_add(1, Relaxed);
        Self(Some(doorbell))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(doorbell) = self.0 {
            // Release: the next user of a dedicated register sees whose turn it is.
            doorbell.users.fetch_sub(1, std::sync::atomic::Ordering::Release);
        }
    }
}

/// A system page of one or more UARs.
struct Page {
    sharing: Sharing,
    doorbells: Box<[CachePadded<Doorbell>]>,
    mapping: Mapping,
    _object: Owned,
}

/// The UAR pages of a context. They are allocated as needed, and kept until it closes.
pub struct Doorbells {
    device: &'static Device,
    /// The size of a BlueFlame register; zero if there are none, or the user has turned them off.
    register_bytes: usize,
    uars_per_page: usize,
    /// The page for CQ doorbells.
    uncached: Box<Page>,
    #[allow(clippy::vec_box, reason = "leases point into the pages")]
    pages: Mutex<Vec<Box<Page>>>,
}

impl Page {
    fn new(
        device: &'static Device,
        sharing: Sharing,
        uars: usize,
        register_bytes: usize,
    ) -> Result<Box<Self>> {
        let cached = sharing != Sharing::Uncached;
        let kind = if cached { MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF } else { MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC };
        let (mut offset, mut bytes, mut first_uar) = (0u64, 0u32, 0u32);
        let handle = device
            .kernel
            .method(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC)
            .value(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, u64::from(kind))
            .output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &mut offset)
            .output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &mut bytes)
            .output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &mut first_uar)
            .create(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)?;
        let object = device.kernel.own(UAR, handle);
        let mapping = device.kernel.map(offset, bytes as usize, Access::Write)?;

        let mut doorbells = Vec::new();
        let count = if cached { uars * ORDINARY_REGISTERS_PER_UAR } else { 1 };
        doorbells.try_reserve_exact(count)?;
        for index in 0..count {
            let (uar, within) = (index / ORDINARY_REGISTERS_PER_UAR, index % ORDINARY_REGISTERS_PER_UAR);
            let offset = uar * UAR_BYTES + UAR_BLUEFLAME + within * register_bytes;
            // SAFETY: the doorbells are kept together with their mapping.
            let register = unsafe { BlueFlame::new(&mapping, offset, register_bytes) }?;
            doorbells.push(CachePadded::new(Doorbell {
                quick_sizes: if sharing == Sharing::Dedicated { register.sizes } else { 0 },
                register,
                lock: QueueLock::new(()),
                uar: first_uar.wrapping_add(uar as u32),
                users: AtomicU32::new(0),
            }));
        }
        heap::boxed(Self { sharing, doorbells: doorbells.into(), mapping, _object: object })
    }
}

impl Doorbells {
    pub fn new(
        device: &'static Device,
        limits: &mlx5_ib_alloc_ucontext_resp,
        no_blueflame: bool,
    ) -> Result<Self> {
        let register_bytes = if no_blueflame { 0 } else { limits.bf_reg_size as usize };
        let uars_per_page = limits.num_uars_per_page.max(1) as usize;
        if uars_per_page > crate::hw::page_size() / UAR_BYTES {
            return Err(Error::BAD_ANSWER);
        }
        let uncached = Page::new(device, Sharing::Uncached, uars_per_page, 0)?;
        Ok(Self { device, register_bytes, uars_per_page, uncached, pages: Mutex::default() })
    }

    /// The register that arms CQs, and the index of its UAR.
    pub fn for_cq(&'static self) -> Result<(Register, u32)> {
        // SAFETY: the context keeps the mapping, and outlives its CQs.
        Ok((unsafe { self.uncached.mapping.register(UAR_CQ_DOORBELL, 8) }?, self.uncached.doorbells[0].uar))
    }

    pub fn for_thread_domain(&'static self) -> Result<Lease> {
        self.lease(&[(Sharing::ThreadDomain, u32::MAX)]).map(|(_, lease)| lease)
    }

    /// The doorbell of a QP: its thread domain's, or one of its own while there are any, or the least shared.
    pub fn for_qp(&'static self, thread_domain: Option<&Lease>) -> Result<(&'static Doorbell, Lease)> {
        match thread_domain.and_then(|lease| lease.0) {
            Some(doorbell) => Ok((doorbell, Lease(None))),
            None => self.lease(&[(Sharing::Dedicated, DEDICATED), (Sharing::Shared, SHARED)]),
        }
    }

    /// A doorbell of the first of `kinds` that has one to give, where each kind has a most.
    fn lease(&'static self, kinds: &[(Sharing, u32)]) -> Result<(&'static Doorbell, Lease)> {
        let mut pages = self.pages.lock().unwrap_or_else(PoisonError::into_inner);
        for &(sharing, most) in kinds.iter().filter(|_| self.register_bytes != 0) {
            // Acquire: pairs with the drop of a lease.
            let users = |doorbell: &&Doorbell| doorbell.users.load(std::sync::atomic::Ordering::Acquire);
            let exclusive = sharing != Sharing::Shared;
            let all_taken = Self::of_kind(&pages, sharing).all(|doorbell| users(&doorbell) != 0);
            if (all_taken || !exclusive) && Self::of_kind(&pages, sharing).count() < most as usize {
                pages.try_reserve(1)?;
                pages.push(Page::new(self.device, sharing, self.uars_per_page, self.register_bytes)?);
            }
            let least_used = Self::of_kind(&pages, sharing).min_by_key(users);
            if let Some(doorbell) = least_used.filter(|doorbell| !exclusive || users(doorbell) == 0) {
                // SAFETY: pages are boxed, and stay until the context closes.
                let doorbell = unsafe { &*std::ptr::from_ref(doorbell) };
                return Ok((doorbell, Lease::new(doorbell)));
            }
        }
        Ok((&self.uncached.doorbells[0], Lease::new(&self.uncached.doorbells[0])))
    }

    fn of_kind(pages: &[Box<Page>], sharing: Sharing) -> impl Iterator<Item = &Doorbell> {
        pages
            .iter()
            .filter(move |page| page.sharing == sharing)
            .flat_map(|page| &page.doorbells)
            .map(|doorbell| &**doorbell)
    }
}
