//! The doorbell pages of a context (`calc_total_bfregs` and `uar_mmap` in main.c, `alloc_bfreg` in qp.c).

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroce_kernel_abi::mlx5::*;

use crate::linux::pages::Pages;
use crate::linux::uverbs::Call;
use crate::{Errno, Result, require};

/// `MLX5_MAX_BFREGS` and `MLX5_MAX_DYN_BFREGS` in include/linux/mlx5/device.h.
const MAX_STATIC_REGISTERS: u32 = 512;
const DYNAMIC_REGISTERS: u32 = 1024;
const PER_UAR: u32 = ORDINARY_REGISTERS_PER_UAR as u32;
/// The number of a context's first UAR. Lower ones are the kernel's.
const FIRST: u32 = 16;

/// UARs in a page of the system.
pub(super) fn uars_per_page() -> u32 {
    (rustix::param::page_size() / UAR_BYTES) as u32
}

/// The registers of a provider that has the kernel allocate them, as those before rdma-core 29 do.
pub(super) struct StaticRegisters {
    per_page: u32,
    low_latency: u32,
    /// How many QPs use each register.
    users: Vec<u32>,
    /// The first UAR of each page: the static pages, then those that `mmap` has allocated.
    pages: Vec<Option<u32>>,
}

#[derive(Default)]
pub(super) struct Uars {
    /// Each page, by its first UAR.
    pages: BTreeMap<u32, Arc<Pages>>,
    allocated: u32,
    pub fixed: Option<StaticRegisters>,
}

impl StaticRegisters {
    pub fn count(&self) -> u32 {
        self.users.len() as u32
    }

    pub fn dynamic_count(&self) -> u32 {
        self.pages.len() as u32 * self.per_page - self.count()
    }

    fn uar(&self, register: u32) -> Result<u32> {
        let first =
            self.pages.get((register / self.per_page) as usize).copied().flatten().ok_or(Errno::INVAL)?;
        Ok(first + register % self.per_page / PER_UAR)
    }

    /// The UAR of a register on a page that `mmap` has allocated.
    pub fn dynamic_uar(&self, register: u32) -> Result<u32> {
        self.uar(register.saturating_add(self.count()))
    }

    /// Gives a QP a free low-latency register, or else the least used of the others, and its UAR.
    pub fn choose(&self) -> Result<(u32, u32)> {
        let shared_end = self.count() - self.low_latency;
        let users = |register: &u32| self.users[*register as usize];
        let dedicated = (shared_end..self.count()).find(|register| users(register) == 0);
        let register = dedicated.or((1..shared_end).min_by_key(users)).unwrap_or(0);
        Ok((register, self.uar(register)?))
    }

    pub fn count_user(&mut self, register: u32, change: i32) {
        self.users[register as usize] = self.users[register as usize].wrapping_add_signed(change);
    }
}

impl Uars {
    pub fn with_static_registers(call: &mut Call, request: &mlx5_ib_alloc_ucontext_req_v2) -> Result<Self> {
        require(request.total_num_bfregs > 0, Errno::INVAL)?;
        require(request.total_num_bfregs <= MAX_STATIC_REGISTERS, Errno::NOMEM)?;
        let small_uars = request.lib_caps & u64::from(MLX5_LIB_CAP_4K_UAR) != 0;
        let per_page = PER_UAR * if small_uars { uars_per_page() } else { 1 };
        let (count, mut uars) = (request.total_num_bfregs.next_multiple_of(per_page), Self::default());
        let mut pages =
            (0..count / per_page).map(|_| uars.allocate(call).map(Some)).collect::<Result<Vec<_>>>()?;
        pages.resize(pages.len() + DYNAMIC_REGISTERS.div_ceil(per_page) as usize, None);
        let (low_latency, users) = (request.num_low_latency_bfregs, vec![0; count as usize]);
        uars.fixed = Some(StaticRegisters { per_page, low_latency, users, pages });
        Ok(uars)
    }

    /// Allocates a page, and gives its first UAR.
    pub fn allocate(&mut self, call: &mut Call) -> Result<u32> {
        // A CQ names its UAR in 16 bits.
        let slots = (u32::from(u16::MAX) - FIRST) / uars_per_page();
        let mut numbers = (0..slots).map(|slot| FIRST + (self.allocated + slot) % slots * uars_per_page());
        let number = numbers.find(|number| !self.pages.contains_key(number)).ok_or(Errno::NOMEM)?;
        self.pages.insert(number, call.machine.host.local.pages.allocate(UAR_BYTES)?);
        self.allocated = (self.allocated + 1) % slots;
        Ok(number)
    }

    pub fn free(&mut self, number: u32) {
        self.pages.remove(&number);
    }

    pub fn page(&self, first: u32) -> Result<Arc<Pages>> {
        self.pages.get(&first).cloned().ok_or(Errno::INVAL)
    }

    /// Has the queue being created keep a UAR, and gives the device's view of it.
    pub fn attach(&self, call: &mut Call, number: u32) -> Result<u64> {
        let within = number.wrapping_sub(FIRST) % uars_per_page();
        let page = self.page(number.wrapping_sub(within))?;
        let address = page.address() + u64::from(within) * UAR_BYTES as u64;
        call.keep(page);
        Ok(address)
    }

    /// The first UAR, which serves the CQs of a context with static registers.
    pub fn first_static(&self) -> Result<u32> {
        self.fixed.as_ref().ok_or(Errno::INVAL)?.uar(0)
    }

    /// A static page, or with `allocating` a further one, which can be mapped only once.
    pub fn map_static(&mut self, call: &mut Call, index: u32, allocating: bool) -> Result<Arc<Pages>> {
        let fixed = self.fixed.as_ref().ok_or(Errno::INVAL)?;
        let count = fixed.count() / fixed.per_page;
        if !allocating {
            require(index < count, Errno::INVAL)?;
            return self.page(fixed.uar(index * fixed.per_page)?);
        }
        let slot = (count + index) as usize;
        require(fixed.pages.get(slot) == Some(&None), Errno::INVAL)?;
        let number = self.allocate(call)?;
        self.fixed.as_mut().ok_or(Errno::INVAL)?.pages[slot] = Some(number);
        self.page(number)
    }
}
