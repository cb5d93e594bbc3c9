//! The verbs that few programs call. A NIC that lacks one must refuse it alike under both providers.

use super::episode::Episode;
use super::posting::SendRequest;
use super::probe::*;
use super::{MEMORY_ADDRESS, MEMORY_BYTES, outcome};
use crate::transcript::note;
use anyhow::{Context as _, Result};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use std::os::fd::{AsRawFd, FromRawFd};

pub const MEMORY: *mut std::ffi::c_void = MEMORY_ADDRESS as _;
/// Where a region appears to start, when that is not its address.
pub const ALIAS: u64 = 0x7000_0000;

impl Episode<'_> {
    /// Reads from `source` into `sink`, to show that their keys work.
    pub fn read_through(&mut self, source: Remote, sink: Sge<'static>) {
        self.drain();
        let list = [SendRequest { sges: vec![sink], ..self.simple(Op::Read(source)) }];
        self.post(0, &list, false);
        self.drain();
    }

    /// Takes over a new region, and reads from `start` in it.
    ///
    /// # Safety
    /// `raw` is what a registering call has just returned.
    pub unsafe fn try_region(
        &mut self,
        call: &str,
        raw: *mut ibv_mr,
        start: u64,
    ) -> Result<Option<Handle<ibv_mr>>> {
        // SAFETY: the caller's promise. The region is dropped before its domain.
        let region = outcome(call, unsafe { Handle::adopt(raw, library()?.ibv_dereg_mr, Vec::new) });
        if region.is_some() {
            // SAFETY: it is not null.
            let (ibv_mr { lkey, rkey, length, .. }, sink) = (unsafe { *raw }, self.send_sge(200));
            note!("keys {lkey:#x} and {rkey:#x}, {length} bytes");
            self.read_through(Remote { address: start, rkey }, sink);
        }
        Ok(region)
    }

    fn register_with(&mut self, access: u32) -> Result<Option<Handle<ibv_mr>>> {
        let register = library()?.ibv_reg_mr_iova2.context("ibv_reg_mr_iova2")?;
        let start = if access & IBV_ACCESS_ON_DEMAND == 0 { ALIAS } else { MEMORY_ADDRESS as u64 };
        // SAFETY: the player's memory is never unmapped.
        unsafe {
            self.try_region(
                "reg_mr_iova2",
                register(self.pd.raw(), MEMORY, 8192, start, ALL_ACCESS | access),
                start,
            )
        }
    }
}

fn reregister(e: &mut Episode, _: bool) -> Result<()> {
    let (mr, other) = (e.pd.register(&e.player.memory, 0)?, e.context.alloc_pd()?);
    for (flags, pd) in [(IBV_REREG_MR_CHANGE_PD, &other), (IBV_REREG_MR_FLAGS_SUPPORTED, &e.pd)] {
        // SAFETY: live objects, and a part of the same memory.
        let result =
            unsafe { (library()?.ibv_rereg_mr)(mr.raw(), flags, pd.raw(), MEMORY, 4096, ALL_ACCESS) };
        note!("rereg_mr: {result}, keys {:#x} and {:#x}", mr.lkey(), mr.rkey());
    }
    Ok(())
}

fn on_demand(e: &mut Episode, _: bool) -> Result<()> {
    if let (Some(region), Some(advise)) =
        (e.register_with(IBV_ACCESS_ON_DEMAND)?, e.context.extended().advise_mr)
    {
        // SAFETY: a live region, and one SGE.
        let result = unsafe {
            let mut range = ibv_sge { addr: MEMORY as u64, length: 4096, lkey: (*region.raw()).lkey };
            advise(e.pd.raw(), IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE, 1, &mut range, 1)
        };
        outcome("advise_mr", check(result));
    }
    Ok(())
}

fn null_region(e: &mut Episode, _: bool) -> Result<()> {
    let alloc = e.context.extended().alloc_null_mr.context("alloc_null_mr")?;
    // SAFETY: a constructor and its destructor. Nothing is stored under the null key.
    unsafe {
        if let Some(null) =
            outcome("alloc_null_mr", Handle::adopt(alloc(e.pd.raw()), library()?.ibv_dereg_mr, Vec::new))
        {
            // The first is short enough to come inside a CQE.
            for length in [8, 300] {
                let (source, sink) = (e.remote(), e.send_sge(length).with_key((*null.raw()).lkey));
                e.read_through(source, sink);
            }
        }
    }
    Ok(())
}

fn device_memory(e: &mut Episode, _: bool) -> Result<()> {
    let operations = e.context.extended();
    let (alloc, free) = operations.alloc_dm.zip(operations.free_dm).context("alloc_dm")?;
    let mut wanted = ibv_alloc_dm_attr { length: 512, log_align_req: 6, comp_mask: 0 };
    // SAFETY: constructors and their destructors, and copies within both memories.
    unsafe {
        let Some(memory) =
            outcome("alloc_dm", Handle::adopt(alloc(e.context.raw(), &mut wanted), free, Vec::new))
        else {
            return Ok(());
        };
        let copy = (*memory.raw()).memcpy_to_dm.context("memcpy_to_dm")?;
        note!(
            "memcpy_to_dm: {}, past the end {}",
            copy(memory.raw(), 64, MEMORY, 256),
            copy(memory.raw(), 500, MEMORY, 64)
        );
        let register = operations.reg_dm_mr.context("reg_dm_mr")?;
        e.try_region(
            "reg_dm_mr",
            register(e.pd.raw(), memory.raw(), 64, 256, ALL_ACCESS | IBV_ACCESS_ZERO_BASED),
            0,
        )?;
    }
    Ok(())
}

fn dma_buffer(e: &mut Episode, _: bool) -> Result<()> {
    let register = library()?.ibv_reg_dmabuf_mr.context("ibv_reg_dmabuf_mr")?;
    // SAFETY: a new descriptor, which the emulator takes as a buffer.
    unsafe {
        let file = std::fs::File::from_raw_fd(libc::memfd_create(c"buffer".as_ptr(), 0));
        std::io::Write::write_all(&mut &file, &e.mr.read(0, 8192))?;
        e.try_region(
            "reg_dmabuf_mr",
            register(e.pd.raw(), 4096, 4096, ALIAS, file.as_raw_fd(), ALL_ACCESS),
            ALIAS,
        )?;
    }
    Ok(())
}

fn first_type_window(e: &mut Episode, _: bool) -> Result<()> {
    let Some(window) = outcome("alloc_mw", e.pd.alloc_mw(IBV_MW_TYPE_1)) else { return Ok(()) };
    for length in [1000, 0] {
        e.drain();
        let (window, region, access) = (window.clone(), e.mr.clone(), IBV_ACCESS_REMOTE_READ);
        let (binding, qp) = (Binding { window, rkey: 0, region, offset: 128, length, access }, &e.ends[0].qp);
        outcome("bind_mw", e.player.device.posting(qp, false, || qp.bind_mw(7, IBV_SEND_SIGNALED, &binding)));
        let (source, sink) = (Remote { rkey: binding.window.rkey(), ..e.mr.remote(128) }, e.send_sge(100));
        e.read_through(source, sink);
    }
    Ok(())
}

fn moderation(e: &mut Episode, _: bool) -> Result<()> {
    let (cq, moderate) = (e.context.create_cq(8, None)?, ibv_moderate_cq { cq_count: 5, cq_period: 20 });
    let modify = e.context.extended().modify_cq.context("modify_cq")?;
    // SAFETY: a live CQ.
    outcome(
        "modify_cq",
        check(unsafe { modify(cq.raw(), &mut ibv_modify_cq_attr { attr_mask: 1, moderate }) }),
    );
    Ok(())
}

fn special_cq(e: &mut Episode, flags: u32) -> Result<()> {
    let spec = CqSpec { entries: 30, flags, ..Default::default() };
    // SAFETY: nothing uses the CQ.
    outcome("create_cq_ex", unsafe { e.context.create_cq_ex_unchecked(&spec) });
    Ok(())
}

fn connection_options(e: &mut Episode, _: bool) -> Result<()> {
    let (query, set) = library()?.ibv_query_ece.zip(library()?.ibv_set_ece).context("ibv_query_ece")?;
    let (qp, mut ece) = (e.pd.create_qp(&QpSpec::new(IBV_QPT_RC, &e.spec.send_cq))?, ibv_ece::default());
    // SAFETY: a live QP.
    unsafe {
        if outcome("query_ece", check(query(qp.raw(), &mut ece))).is_some() {
            outcome("set_ece", check(set(qp.raw(), &mut ece)));
            qp.connect(&e.path, qp.number())?;
            note!("{ece:?}");
            outcome("query_ece", check(query(qp.raw(), &mut ece)));
            note!("{ece:?}");
        }
    }
    Ok(())
}

fn rate_limit(e: &mut Episode, _: bool) -> Result<()> {
    let limit = e.context.extended().modify_qp_rate_limit.context("modify_qp_rate_limit")?;
    let mut wanted = ibv_qp_rate_limit_attr { rate_limit: 1000, ..Default::default() };
    // SAFETY: a live QP.
    outcome("modify_qp_rate_limit", check(unsafe { limit(e.ends[0].qp.raw(), &mut wanted) }));
    Ok(())
}

fn data_in_order(e: &mut Episode, _: bool) -> Result<()> {
    let query = library()?.ibv_query_qp_data_in_order.context("ibv_query_qp_data_in_order")?;
    // SAFETY: a live QP.
    let answers = [0, 1].map(|flags| unsafe { query(e.ends[0].qp.raw(), IBV_WR_RDMA_WRITE, flags) });
    note!("data in order: {answers:?}");
    Ok(())
}

fn drained_state(e: &mut Episode, _: bool) -> Result<()> {
    e.drain();
    outcome("to SQD", e.ends[0].qp.set_state(IBV_QPS_SQD));
    let list = [SendRequest { op: Op::Write(e.remote()), ..e.simple(Op::Send) }];
    e.post(0, &list, false);
    outcome("to RTS", e.ends[0].qp.set_state(IBV_QPS_RTS));
    Ok(())
}

fn open_qp(e: &mut Episode, _: bool) -> Result<()> {
    let Some(xrcd) = outcome("open_xrcd", e.context.open_xrcd()) else { return Ok(()) };
    let spec = QpSpec {
        xrcd: Some(xrcd.clone()),
        cap: Default::default(),
        ..QpSpec::new(IBV_QPT_XRC_RECV, &e.spec.send_cq)
    };
    let (target, open) = (e.pd.create_qp(&spec)?, e.context.extended().open_qp.context("open_qp")?);
    let comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    let mut wanted = ibv_qp_open_attr {
        comp_mask,
        qp_num: target.number(),
        xrcd: xrcd.raw(),
        qp_type: IBV_QPT_XRC_RECV,
        ..Default::default()
    };
    // SAFETY: live objects. The QP is left to the closing of the context: stock mlx5 crashes when it destroys one.
    note!("open_qp: {}", !unsafe { open(e.context.raw(), &mut wanted) }.is_null());
    Ok(())
}

/// Stock mlx5 and ferroce differ in which empty SGEs they pass on, so random receives of an SRQ have none.
fn empty_srq_sge(e: &mut Episode, _: bool) -> Result<()> {
    let (srq, [from, _to]) = e.pair_with_srq()?;
    srq.post_recv(&mut RecvWr::new(1, &[e.mr.sge(0, 0), e.mr.sge(MEMORY_BYTES - 200, 200)]))?;
    e.send_on(&from, Op::Send)?;
    e.drain();
    Ok(())
}

/// As NCCL posts them: they take only the immediate data of a write. There are enough for each lock to get its bias.
fn receives_without_sges(e: &mut Episode, _: bool) -> Result<()> {
    let (srq, [to_srq, _with_srq]) = e.pair_with_srq()?;
    let (to_own, own) = e.pd.connected_pair(&QpSpec::new(IBV_QPT_RC, &e.spec.send_cq), &e.path)?;
    let write = Op::WriteImmediate(e.mr.remote(200), 7);
    for count in [1, 2].repeat(10) {
        let list = || Vec::from_iter((0..count).map(|id| RecvWr::new(id, &[])));
        srq.post_recv(link(&mut list()))?;
        own.post_recv(link(&mut list()))?;
        for sender in [&to_srq, &to_own].repeat(count as usize) {
            e.send_on(sender, write)?;
            e.drain();
        }
    }
    Ok(())
}

probes! {
    "query-device-ex", RC, ONE, |e, _| Ok(e.context.query_device_ex().map(|device| note!("{device:#?}"))?);
    "reg-mr-iova", RC, ONE, |e, _| e.register_with(0).map(drop);
    "relaxed-ordering", RC, ONE, |e, _| e.register_with(IBV_ACCESS_RELAXED_ORDERING).map(drop);
    "rereg-mr", RC, ONE, reregister;
    "on-demand-paging", RC, ONE, on_demand;
    "null-mr", RC, ONE, null_region;
    "device-memory", RC, ONE, device_memory;
    "dma-buffer", RC, ONE, dma_buffer;
    "window-of-type-1", RC, ONE, first_type_window;
    "cq-moderation", RC, ONE, moderation;
    "single-threaded-cq", RC, ONE, |e, _| special_cq(e, IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
    "cq-that-may-overrun", RC, ONE, |e, _| special_cq(e, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN);
    "ece", RC, ONE, connection_options;
    "rate-limit", RC, ONE, rate_limit;
    "data-in-order", RC, ONE, data_in_order;
    "drained-state", RC, ONE, drained_state;
    "open-qp", RC, ONE, open_qp;
    "empty-srq-sge", RC, ONE, empty_srq_sge;
    "receives-without-sges", RC, ONE, receives_without_sges;
}
