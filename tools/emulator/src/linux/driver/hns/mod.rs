//! Linux's `hns_roce` (drivers/infiniband/hw/hns): a context, and the commands that are not about queues
//! (hns_roce_main.c, hns_roce_pd.c, hns_roce_ah.c).

mod queues;

use std::collections::HashMap;
use std::mem::offset_of;
use std::sync::{Arc, Weak};

use ferroce_kernel_abi::hns::*;
use ferroce_kernel_abi::uverbs::*;
use zerocopy::IntoBytes;

use super::{Driver, Module};
use crate::device::model::hns::*;
use crate::fabric::{Cq, Linux, MAX_QUEUES, Path, Qp, Ring, Srq};
use crate::linux::descriptors::MapRequest;
use crate::linux::pages::Pages;
use crate::linux::uverbs::{Call, Change};
use crate::{Errno, Result, require};

pub(super) static MODULE: Module =
    Module { methods: &[], has_command, open: |call| Ok(Box::new(Context::open(call)?)) };

/// The masks of commands that `hns_roce_register_device` set, up to Linux 5.10.
fn has_command(linux: Linux, command: u32) -> bool {
    const EXTENDED: u32 = IB_USER_VERBS_CMD_FLAG_EXTENDED;
    linux > Linux::V5_10
        || command == EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_CQ
        || command & EXTENDED == 0
            && !matches!(command, IB_USER_VERBS_CMD_CREATE_AH | IB_USER_VERBS_CMD_OPEN_XRCD)
}

/// `struct hns_roce_ucontext`.
pub(super) struct Context {
    pub chip: &'static Hip,
    pub linux: Linux,
    /// The `HNS_ROCE_*_FLAGS` that both sides have.
    pub config: u32,
    pub doorbells: Arc<Pages>,
    /// The QPs' own windows, by their offsets in the device's file.
    windows: HashMap<u64, Weak<Pages>>,
}

impl Context {
    /// `hns_roce_alloc_ucontext`.
    pub fn open(call: &mut Call) -> Result<Self> {
        type Response = hns_roce_ib_alloc_ucontext_resp;
        /// Of the four kinds of congestion control, the firmware has DCQCN.
        const CONGESTION_CONTROL: u8 = 1 << HNS_ROCE_CREATE_QP_FLAGS_DCQCN;
        let (request, linux): (hns_roce_ib_alloc_ucontext, _) =
            (call.arguments.driver_request(), call.linux());
        let chip = if call.model().attributes().base.hw_ver == HIP08 { &HIP_08 } else { &HIP_09 };
        let (offered, known) = match linux {
            Linux::V5_10 => (0, offset_of!(Response, srq_tab_size)),
            Linux::V6_1 => (HNS_ROCE_EXSGE_FLAGS, offset_of!(Response, congest_type)),
            Linux::V6_12 => (
                HNS_ROCE_EXSGE_FLAGS | HNS_ROCE_RQ_INLINE_FLAGS | HNS_ROCE_CQE_INLINE_FLAGS,
                size_of::<Response>(),
            ),
        };
        let config = if chip.is_hip08() { 0 } else { request.config & offered };
        let response = Response {
            qp_tab_size: MAX_QUEUES as u32,
            cqe_size: chip.cqe_bytes,
            srq_tab_size: MAX_QUEUES as u32,
            config,
            max_inline_data: if config & HNS_ROCE_EXSGE_FLAGS == 0 { 0 } else { chip.max_inline },
            congest_type: if chip.is_hip08() { 0 } else { CONGESTION_CONTROL },
            ..Default::default()
        };
        call.arguments.driver_respond(&response.as_bytes()[..known]);
        let doorbells = call.machine.host.local.pages.allocate(NIC_PAGE_BYTES as usize)?;
        Ok(Self { chip, linux, config, doorbells, windows: HashMap::new() })
    }

    /// `qp_mmap_entry` in hns_roce_qp.c. Gives the window's offset in the file, and the device's view of it.
    pub fn add_window(&mut self, call: &mut Call, qpn: u32) -> Result<(u64, u64)> {
        let (pages, offset) =
            (call.machine.host.local.pages.allocate(DIRECT_WINDOW_BYTES)?, window_offset(qpn));
        self.windows.insert(offset, Arc::downgrade(&pages));
        let address = pages.address();
        call.keep(pages);
        Ok((offset, address))
    }
}

fn window_offset(qpn: u32) -> u64 {
    (u64::from(qpn) + 1) * DIRECT_WINDOW_BYTES as u64
}

impl Driver for Context {
    fn describe_device(&self, attributes: &mut ib_uverbs_ex_query_device_resp) {
        if self.linux == Linux::V5_10 {
            attributes.device_cap_flags_ex &= !IB_UVERBS_DEVICE_XRC;
            attributes.base.max_sge_rd = 1;
        }
        if self.linux < Linux::V6_12 {
            (attributes.base.max_ah, attributes.cq_moderation_caps) = Default::default();
        }
    }

    /// `hns_roce_mmap`, and `rdma_user_mmap_io` in core/ib_core_uverbs.c.
    fn mmap(&mut self, _: &mut Call, request: &MapRequest) -> Result<Arc<Pages>> {
        let pages = match request.offset {
            0 => self.doorbells.clone(),
            offset => self.windows.get(&offset).and_then(Weak::upgrade).ok_or(Errno::INVAL)?,
        };
        let length = request.length.next_multiple_of(rustix::param::page_size());
        require(length == size_of_val(pages.words()), Errno::INVAL).map(|()| pages)
    }

    fn alloc_pd(&mut self, call: &mut Call, number: u32) -> Result<()> {
        call.arguments.driver_respond(&hns_roce_ib_alloc_pd_resp { pdn: number });
        Ok(())
    }

    /// `mtr_alloc_bufs` in hns_roce_mr.c.
    fn refuse_pages(&self, _: Errno) -> Errno {
        Errno::NOMEM
    }

    /// `hns_roce_create_ah`.
    fn create_ah(&mut self, call: &mut Call, path: &Path) -> Result<()> {
        require(!self.chip.is_hip08(), Errno::OPNOTSUPP)?;
        require(path.service_level <= HIGHEST_LEVEL, Errno::INVAL)?;
        if self.linux >= Linux::V6_12 {
            let (dmac, priority) = (path.destination_mac, path.service_level);
            call.arguments.driver_respond(&hns_roce_ib_create_ah_resp { dmac, priority, tc_mode: 0 });
        }
        Ok(())
    }

    fn create_cq(&mut self, call: &mut Call, number: u32, cq: &mut Cq, entries: u32) -> Result<u32> {
        queues::create_cq(self, call, number, cq, entries)
    }

    /// `hns_roce_v2_modify_cq` in hns_roce_hw_v2.c shortens a period that is too long.
    fn takes_any_moderation(&self) -> bool {
        true
    }

    fn create_srq(&mut self, call: &mut Call, number: u32, srq: &mut Srq) -> Result<()> {
        queues::create_srq(self, call, number, srq)
    }

    /// `hns_roce_v2_modify_srq`.
    fn refuse_srq_resize(&self) -> Errno {
        if self.linux >= Linux::V6_1 { Errno::OPNOTSUPP } else { Errno::INVAL }
    }

    fn create_qp(&mut self, call: &mut Call, qpn: u32, qp: &mut Qp) -> Result<()> {
        queues::create_qp(self, call, qpn, qp)
    }

    fn modify_qp(&mut self, call: &mut Call, _: u32, qp: &mut Qp, change: Change) -> Result<()> {
        queues::modify_qp(call, qp, change)
    }

    fn query_qp(&mut self, qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {
        queues::query_qp(qp, response);
    }

    fn release(&mut self, _: &mut Call, kind: u32, number: u32) {
        if kind == UVERBS_OBJECT_QP {
            self.windows.remove(&window_offset(number));
        }
    }
}
