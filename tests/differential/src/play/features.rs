//! Features that need queues or domains of their own, each used to move data where the NIC has it.

use super::episode::Episode;
use super::probe::*;
use super::rare::{ALIAS, MEMORY};
use super::{MEMORY_BYTES, outcome};
use crate::transcript::{cover, note};
use anyhow::{Context as _, Result};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use std::ffi::c_void;
use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

impl Episode<'_> {
    /// Posts a request of 100 bytes to a QP that is not one of the two.
    pub fn send_on(&self, qp: &Qp, op: Op) -> Result<()> {
        let sges = [self.mr.sge(0, 100)];
        let mut request = SendWr::new(2, op, &sges).flags(IBV_SEND_SIGNALED);
        Ok(self.player.device.posting(qp, false, || qp.post_send(&mut request))?)
    }

    /// An SRQ for seven receives, and two more QPs that use it.
    pub fn pair_with_srq(&mut self) -> Result<(Srq, [Qp; 2])> {
        self.drain();
        let srq = self.pd.create_srq(7, 2)?;
        let mut spec = QpSpec { srq: Some(srq.clone()), ..QpSpec::new(IBV_QPT_RC, &self.spec.send_cq) };
        (spec.cap.max_recv_wr, spec.cap.max_recv_sge) = (0, 0);
        Ok((srq, self.pd.connected_pair(&spec, &self.path)?.into()))
    }

    /// Writes three times between two new QPs of `domain`, and keeps them.
    fn write_in(&self, domain: &Pd, cq: &Cq) -> Result<(Qp, Qp)> {
        let pair = domain.connected_pair(&QpSpec::new(IBV_QPT_RC, cq), &self.path)?;
        for offset in [200, 400, 600] {
            self.send_on(&pair.0, Op::Write(self.mr.remote(offset)))?;
        }
        Ok(pair)
    }

    /// Runs [`Self::write_in`] with a new CQ of `context`, and polls that CQ.
    fn write_through(&self, context: &Context, domain: &Pd) -> Result<()> {
        let cq = context.create_cq(8, None)?;
        let _pair = self.write_in(domain, &cq)?;
        note!("{:?}", cq.wait(3)?.iter().map(|wc| (wc.wr_id, wc.status, wc.opcode)).collect::<Vec<_>>());
        Ok(())
    }
}

fn thread_domain(e: &mut Episode, _: bool) -> Result<()> {
    // SAFETY: the player has one thread.
    let Some(thread) = outcome("alloc_td", unsafe { e.context.alloc_td() }) else { return Ok(()) };
    cover("thread domains");
    e.write_through(&e.context, &e.pd.parent_domain(Some(&thread))?)
}

/// The buffers that a parent domain's allocator has given out and not got back.
static OUTSTANDING: AtomicI32 = AtomicI32::new(0);

unsafe extern "C" fn allocate(
    _: *mut ibv_pd,
    _: *mut c_void,
    bytes: usize,
    alignment: usize,
    _: u64,
) -> *mut c_void {
    OUTSTANDING.fetch_add(1, Relaxed);
    // Whole pages, as the player write-protects those of a send ring.
    let bytes = bytes.next_multiple_of(4096);
    // SAFETY: new memory, which is cleared if there is any.
    unsafe {
        let buffer = libc::aligned_alloc(alignment.max(4096), bytes);
        if buffer.is_null() { buffer } else { libc::memset(buffer, 0, bytes) }
    }
}

unsafe extern "C" fn release(_: *mut ibv_pd, _: *mut c_void, buffer: *mut c_void, _: u64) {
    OUTSTANDING.fetch_sub(1, Relaxed);
    // SAFETY: it came from `allocate`.
    unsafe { libc::free(buffer) }
}

fn allocator(e: &mut Episode, _: bool) -> Result<()> {
    let alloc = e.context.extended().alloc_parent_domain.context("alloc_parent_domain")?;
    let mut wanted = ibv_parent_domain_init_attr {
        pd: e.pd.raw(),
        comp_mask: IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
        alloc: Some(allocate),
        free: Some(release),
        ..Default::default()
    };
    // SAFETY: a constructor and its destructor. The domain is dropped before the episode's.
    let domain =
        unsafe { Handle::adopt(alloc(e.context.raw(), &mut wanted), library()?.ibv_dealloc_pd, Vec::new) };
    if let Some(domain) = outcome("alloc_parent_domain", domain) {
        e.drain();
        let pair = e.write_in(&domain, &e.spec.send_cq)?;
        e.drain();
        note!("the allocator is used: {}", OUTSTANDING.load(Relaxed) > 0);
        drop(pair);
        note!("buffers that it did not get back: {}", OUTSTANDING.load(Relaxed));
        cover("parent domains with an allocator");
    }
    Ok(())
}

/// Imports the context with its domain, its region and some device memory, and uses them from there.
fn import(e: &mut Episode, _: bool) -> Result<()> {
    unsafe extern "C" fn unimport_pd(pd: *mut ibv_pd) -> i32 {
        // SAFETY: the caller's imported domain.
        library().ok().and_then(|verbs| verbs.ibv_unimport_pd).inspect(|call| unsafe { call(pd) });
        0
    }
    let (verbs, operations) = (library()?, e.context.extended());
    let (device, pd) = verbs.ibv_import_device.zip(verbs.ibv_import_pd).context("ibv_import_device")?;
    let (mr, unimport_mr) = verbs.ibv_import_mr.zip(verbs.ibv_unimport_mr).context("ibv_import_mr")?;
    let (dm, unimport_dm) = verbs.ibv_import_dm.zip(verbs.ibv_unimport_dm).context("ibv_import_dm")?;
    let (alloc, free) = operations.alloc_dm.zip(operations.free_dm).context("alloc_dm")?;
    // SAFETY: constructors and their destructors, on live objects, and copies within both memories.
    unsafe {
        let file = libc::dup((*e.context.raw()).cmd_fd);
        let Some(context) =
            outcome("import_device", Handle::adopt(device(file), verbs.ibv_close_device, Vec::new))
        else {
            libc::close(file);
            return Ok(());
        };
        let domain = Handle::adopt(pd(context.raw(), (*e.pd.raw()).handle), unimport_pd, Vec::new)?;
        let region = mr(domain.raw(), (*e.mr.raw()).handle).as_mut().context("import_mr")?;
        note!("keys {:#x} and {:#x}, {} bytes", region.lkey, region.rkey, region.length);
        unimport_mr(region);
        e.write_through(&context, &domain)?;
        cover("imported contexts");

        let mut wanted = ibv_alloc_dm_attr { length: 256, log_align_req: 6, comp_mask: 0 };
        let memory = Handle::adopt(alloc(e.context.raw(), &mut wanted), free, Vec::new)?;
        let (imported, mut copy) = (dm(context.raw(), (*memory.raw()).handle), [0u8; 16]);
        (*memory.raw()).memcpy_to_dm.context("memcpy_to_dm")?(memory.raw(), 32, MEMORY, copy.len());
        if let Some(read) = imported.as_ref().and_then(|imported| imported.memcpy_from_dm) {
            let result = read(copy.as_mut_ptr().cast(), imported, 32, copy.len());
            note!("memcpy_from_dm: {result}, {copy:x?}");
            unimport_dm(imported);
        }
    }
    Ok(())
}

/// The times differ from run to run, but they must lie in order between two readings of the clock.
fn timestamps(e: &mut Episode, _: bool) -> Result<()> {
    let query = e.context.extended().query_rt_values.context("query_rt_values")?;
    let clock = || {
        let mut values = ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: a live context, and a writable result.
        let result = check(unsafe { query(e.context.raw(), &mut values) });
        outcome("query_rt_values", result).map(|()| values.raw_clock.tv_nsec as u64)
    };
    let spec = CqSpec { entries: 30, fields: IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, ..Default::default() };
    let mut times = Vec::from_iter(clock());
    let Some(cq) = outcome("create_cq_ex", e.context.create_cq_ex(&spec)) else { return Ok(()) };
    let _pair = e.write_in(&e.pd, &cq)?;
    let mut poll = cq.start_poll()?.context("no completion")?;
    times.push(poll.read_completion_ts());
    while poll.advance()? {
        times.push(poll.read_completion_ts());
    }
    times.extend(clock());
    note!("{} times, in order: {}", times.len(), times.is_sorted());
    cover("CQs with timestamps");
    Ok(())
}

fn srq_limit(e: &mut Episode, _: bool) -> Result<()> {
    let (srq, [from, _to]) = e.pair_with_srq()?;
    for id in 0..5 {
        srq.post_recv(&mut RecvWr::new(id, &[e.mr.sge(MEMORY_BYTES - 200, 200)]))?;
    }
    note!("too many SGEs: {}", srq.post_recv(&mut RecvWr::new(9, &[e.mr.sge(0, 8); 100])).is_err());
    outcome("resize", srq.modify(ibv_srq_attr { max_wr: 100, ..Default::default() }, IBV_SRQ_MAX_WR));
    for srq_limit in [1000, 3] {
        outcome("modify_srq", srq.modify(ibv_srq_attr { srq_limit, ..Default::default() }, IBV_SRQ_LIMIT));
    }
    for _ in 0..4 {
        e.send_on(&from, Op::Send)?;
        e.drain();
        note!("{:?}", srq.query()?);
    }
    Ok(())
}

fn multicast(e: &mut Episode, _: bool) -> Result<()> {
    const EVERY_MEMBER: u32 = 0xff_ffff;
    let (verbs, member) = (library()?, e.ends[1].qp.raw());
    let group = ibv_gid { raw: Ipv6Addr::new(0xff0e, 0, 0, 0, 0, 0, 0, 0x1234).octets() };
    // SAFETY: a live QP.
    if outcome("attach_mcast", check(unsafe { (verbs.ibv_attach_mcast)(member, &group, 0) })).is_none() {
        return Ok(());
    }
    let mut address = e.context.path_by_gid(1, 5)?.address;
    (address.grh.dgid, address.grh.flow_label) = (group, 9);
    let (ah, list) = (e.pd.create_ah(&address)?, [e.simple(Op::Send)]);
    e.drain();
    e.offer_receives(1, &list);
    let request = SendWr::new(1, Op::Send, &list[0].sges).flags(IBV_SEND_SIGNALED);
    let qp = &e.ends[0].qp;
    e.player.device.posting(qp, false, || qp.post_send(&mut request.to(&ah, EVERY_MEMBER, QKEY)))?;
    cover("datagrams to a group");
    // SAFETY: a live QP.
    note!("detach twice: {:?}", [(); 2].map(|()| unsafe { (verbs.ibv_detach_mcast)(member, &group, 0) }));
    // The datagram may have used a receive.
    e.recover()
}

fn extended_registration(e: &mut Episode, _: bool) -> Result<()> {
    let register = library()?.ibv_reg_mr_ex.context("ibv_reg_mr_ex")?;
    let mut wanted = ibv_mr_init_attr {
        length: 8192,
        access: ALL_ACCESS as i32,
        comp_mask: (IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA).into(),
        iova: ALIAS,
        addr: MEMORY,
        ..Default::default()
    };
    // SAFETY: the player's memory is never unmapped.
    unsafe { e.try_region("reg_mr_ex", register(e.pd.raw(), &mut wanted), ALIAS).map(drop) }
}

fn whole_address_space(e: &mut Episode, _: bool) -> Result<()> {
    let (register, access) = (library()?.ibv_reg_mr, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
    // SAFETY: only the player's memory is read through it.
    unsafe {
        let region = register(e.pd.raw(), std::ptr::null_mut(), usize::MAX, access);
        e.try_region("reg_mr", region, MEMORY as u64).map(drop)
    }
}

fn resize(e: &mut Episode, _: bool) -> Result<()> {
    let cq = e.context.create_cq(8, None)?;
    let _pair = e.write_in(&e.pd, &cq)?;
    for entries in [100, 1, 20] {
        outcome("resize_cq", cq.resize(entries));
        note!("the CQ holds {}", cq.capacity());
    }
    note!("{:?}", cq.wait(3)?.iter().map(|wc| (wc.wr_id, wc.status)).collect::<Vec<_>>());
    Ok(())
}

/// A datagram at each static rate, and at each service level.
fn address_vectors(e: &mut Episode, builder: bool) -> Result<()> {
    for step in (0..=IBV_RATE_800_GBPS as u8).filter(|&rate| rate != 1) {
        let address = ibv_ah_attr { static_rate: step, sl: step % 16, ..e.random_path()?.address };
        if let Some(ah) = outcome("create_ah", e.pd.create_ah(&address)) {
            e.ah = Some(ah);
            e.spoiled(builder, |_, _| {})?;
            cover("address vectors");
        }
    }
    Ok(())
}

fn other_qp(e: &mut Episode, kind: ibv_qp_type) -> Result<()> {
    let mut spec = QpSpec::new(kind, &e.spec.send_cq);
    (spec.cap.max_recv_wr, spec.cap.max_recv_sge) = (0, 0);
    outcome("create_qp", e.pd.create_qp(&spec));
    Ok(())
}

probes! {
    "thread-domain", RC, ONE, thread_domain;
    "allocator", RC, ONE, allocator;
    "import", RC, ONE, import;
    "timestamps", RC, ONE, timestamps;
    "srq-limit", RC, ONE, srq_limit;
    "multicast", UD, ONE, multicast;
    "reg-mr-ex", RC, ONE, extended_registration;
    "implicit-paging", RC, ONE, whole_address_space;
    "resize-cq", RC, ONE, resize;
    "address-vectors", UD, BOTH, address_vectors;
    "fence", RC, BOTH, |e, api| e.spoiled(api, |_, w| w.flags |= IBV_SEND_FENCE);
    "uc-qp", RC, ONE, |e, _| other_qp(e, IBV_QPT_UC);
    "ud-qp", RC, ONE, |e, _| other_qp(e, IBV_QPT_UD);
    "xrc-qp", RC, ONE, |e, _| other_qp(e, IBV_QPT_XRC_SEND);
    "address-handle", RC, ONE, |e, _| Ok(_ = outcome("create_ah", e.pd.create_ah(&e.path.address)));
    "empty-inline", ANY, BOTH, |e, api| e.spoiled(api, |_, w| (w.flags, w.sges) = (w.flags | IBV_SEND_INLINE, vec![]));
    "empty-receive-sge", RC, ONE, |e, api| {
        e.recover()?;
        // An SRQ has a probe of its own.
        let sges = [e.receive_sge(usize::from(e.srq.is_some())), e.receive_sge(2048)];
        e.receive(1, &[sges[2 - e.receive_limits.1.min(2)..].to_vec()], |_| {});
        e.spoiled(api, |_, _| {})
    };
    "qp-without-sends", RC, ONE, |e, _| e.bad_qp(|spec| spec.cap.max_send_wr = 0);
    "largest-wqe", RC, ONE, |e, _| e.bad_qp(|spec| spec.cap.max_inline_data = 800);
    "invalidate-unknown-key", RC, BOTH, |e, api| e.spoiled(api, |_, w| w.op = Op::SendInvalidate(0x1234_5678));
}
