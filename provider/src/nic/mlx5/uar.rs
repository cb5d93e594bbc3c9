//! UAR pages, and the sharing of their BlueFlame registers among QPs.

use std::sync::{Mutex, PoisonError};

use crossbeam_utils::CachePadded;
use ferroce_kernel_abi::mlx5::*;
use triomphe::Arc;

use crate::device::Device;
use crate::hw::{Access, Mapping, QueueLock, Register, heap};
use crate::nic::connectx::BlueFlame;
use crate::uverbs::{Kind, Owned};
use crate::{Error, Result};

/// The first QPs of a context get a register each.
pub const DEDICATED: u32 = 4;
/// All later ones share this many.
pub const SHARED: u32 = 12;

const UAR: Kind = Kind { object: MLX5_IB_OBJECT_UAR, destroy: MLX5_IB_METHOD_UAR_OBJ_DESTROY };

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

/// Its page has one, and so does each QP and thread domain that uses the doorbell.
pub type DoorbellHandle = Arc<CachePadded<Doorbell>>;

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

/// A system page of one or more UARs.
struct Page {
    sharing: Sharing,
    doorbells: Vec<DoorbellHandle>,
    mapping: Mapping,
    _object: Owned,
}

/// The UAR pages of a context. They are allocated as needed, and kept until it closes.
pub struct Uars {
    device: &'static Device,
    /// The size of a BlueFlame register; zero if there are none, or the user has turned them off.
    register_bytes: u32,
    uars_per_page: usize,
    cq_doorbell: Register<u64>,
    /// The page of `cq_doorbell`.
    uncached: Page,
    pages: Mutex<Vec<Page>>,
}

impl Page {
    fn new(device: &'static Device, sharing: Sharing, uars: usize, register_bytes: u32) -> Result<Self> {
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
            let offset = uar * UAR_BYTES + UAR_BLUEFLAME + within * register_bytes as usize;
            doorbells.push(heap::shared(CachePadded::new(Doorbell {
                register: BlueFlame::new(&mapping, offset, register_bytes)?,
                needs_lock: matches!(sharing, Sharing::Shared | Sharing::ThreadDomain),
                uar: first_uar.wrapping_add(uar as u32),
                lock: QueueLock::new(()),
            }))?);
        }
        Ok(Self { sharing, doorbells, mapping, _object: object })
    }
}

impl Uars {
    pub fn new(
        device: &'static Device,
        limits: &mlx5_ib_alloc_ucontext_resp,
        no_blueflame: bool,
    ) -> Result<Self> {
        let register_bytes = if no_blueflame { 0 } else { limits.bf_reg_size };
        let uars_per_page = limits.num_uars_per_page.max(1) as usize;
        if uars_per_page > crate::hw::page_size() / UAR_BYTES {
            return Err(Error::BAD_ANSWER);
        }
        let uncached = Page::new(device, Sharing::Uncached, uars_per_page, 0)?;
        let cq_doorbell = uncached.mapping.register(UAR_CQ_DOORBELL)?;
        Ok(Self { device, register_bytes, uars_per_page, cq_doorbell, uncached, pages: Mutex::default() })
    }

    /// The register that arms CQs, and the index of its UAR.
    pub fn for_cq(&self) -> (&Register<u64>, u32) {
        (&self.cq_doorbell, self.uncached.doorbells[0].uar)
    }

    pub fn for_thread_domain(&self) -> Result<DoorbellHandle> {
        self.assign(&[(Sharing::ThreadDomain, u32::MAX)])
    }

    /// A QP gets a doorbell of its own while there are any, and then the least shared.
    pub fn for_qp(&self) -> Result<DoorbellHandle> {
        self.assign(&[(Sharing::Dedicated, DEDICATED), (Sharing::Shared, SHARED)])
    }

    /// A doorbell of the first of `kinds` that has one to give. Each kind comes with how many there may be.
    fn assign(&self, kinds: &[(Sharing, u32)]) -> Result<DoorbellHandle> {
        let mut pages = self.pages.lock().unwrap_or_else(PoisonError::into_inner);
        // `count` acquires, so the next user of a dedicated register sees which half has its turn.
        let users = |doorbell: &&DoorbellHandle| Arc::count(doorbell) - 1;
        for &(sharing, most) in kinds.iter().filter(|_| self.register_bytes != 0) {
            let exclusive = sharing != Sharing::Shared;
            let all_taken = Self::of_kind(&pages, sharing).all(|doorbell| users(&doorbell) != 0);
            if (all_taken || !exclusive) && Self::of_kind(&pages, sharing).count() < most as usize {
                pages.try_reserve(1)?;
                pages.push(Page::new(self.device, sharing, self.uars_per_page, self.register_bytes)?);
            }
            let least_used = Self::of_kind(&pages, sharing).min_by_key(users);
            if let Some(doorbell) = least_used.filter(|doorbell| !exclusive || users(doorbell) == 0) {
                return Ok(doorbell.clone());
            }
        }
        Ok(self.uncached.doorbells[0].clone())
    }

    fn of_kind(pages: &[Page], sharing: Sharing) -> impl Iterator<Item = &DoorbellHandle> {
        pages.iter().filter(move |page| page.sharing == sharing).flat_map(|page| &page.doorbells)
    }
}
