//! Linux's `mlx4_ib` (drivers/infiniband/hw/mlx4: main.c, cq.c, srq.c, qp.c, mr.c).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx4::*;
use ferroce_kernel_abi::uverbs::*;
use rustix::mm::ProtFlags;
use zerocopy::IntoBytes;

use super::{Driver, Module, connectx};
use crate::device::model::connectx::{BLUEFLAME_BYTES, cycles};
use crate::device::model::cx3::*;
use crate::fabric::{Cq, Key, MAX_QUEUES, Path, Qp, Ring, Srq, Transport};
use crate::linux::descriptors::MapRequest;
use crate::linux::pages::Pages;
use crate::linux::uverbs::{Call, Change, Mask};
use crate::{Errno, Result, require};

/// Where the firmware has its clock, within that page.
const CLOCK_OFFSET: usize = 0x9f8;

pub(super) static MODULE: Module =
    Module { methods: &[], has_command: |_, _| true, open: |call| Ok(Box::new(Context::open(call)?)) };

/// `struct mlx4_ib_ucontext`.
pub(super) struct Context {
    uar: Arc<Pages>,
    blueflame: Arc<Pages>,
    clock: Arc<Pages>,
}

/// `mlx4_enable_cqe_eqe_stride` in the core driver's main.c: an entry fills a cache line.
fn cqe_bytes(call: &Call) -> u32 {
    call.machine.fabric.settings.cache_line
}

fn cq_ring(call: &mut Call, address: u64, entries: u32) -> Result<Ring> {
    let ring = Ring { address, entries: (entries + 1).next_power_of_two(), stride: cqe_bytes(call) };
    call.pin(address, ring.bytes(), true).map(|()| ring)
}

/// Fills a ring that [`cq_ring`] has pinned, so that no entry from `counter` on looks written. On the first lap that is
/// the pattern of `mlx4_init_user_cqes` in the core driver's cq.c.
fn init_cqes(call: &mut Call, ring: &Ring, counter: u32) -> Result<()> {
    const UNWRITTEN: u8 = 0xcc;
    let mut entries = vec![UNWRITTEN; ring.bytes() as usize];
    for counter in
        (0..ring.entries).map(|ahead| counter.wrapping_add(ahead)).filter(|&counter| ring.odd_lap(counter))
    {
        entries[(ring.entry(counter) - ring.address) as usize..][..ring.stride as usize]
            .fill(UNWRITTEN ^ OWNER);
    }
    // SAFETY: this command gives the ring to the device.
    unsafe { call.machine.user_memory()?.write(ring.address, &entries) }
}

fn pin_record(call: &mut Call, address: u64) -> Result<u64> {
    call.pin_record(address).map(|()| address)
}

/// `set_rq_size`.
fn receive_ring(qp: &mut Qp, inline_bytes: u32) -> Result<Ring> {
    let (has_queue, capacity) = (qp.transport != Transport::XrcSend && qp.srq == 0, &mut qp.capacity);
    require(capacity.max_recv_wr <= MAX_REQUESTS && capacity.max_recv_sge <= MAX_SGES, Errno::INVAL)?;
    if !has_queue {
        require(capacity.max_recv_wr == 0 && inline_bytes == 0, Errno::INVAL)?;
        capacity.max_recv_sge = 0;
        return Ok(Ring { address: 0, entries: 0, stride: 0 });
    }
    // Receiving into the WQE belongs to raw Ethernet, and `query_device` offers none of it.
    require(capacity.max_recv_wr > 0 && capacity.max_recv_sge > 0 && inline_bytes == 0, Errno::INVAL)?;
    capacity.max_recv_wr = capacity.max_recv_wr.next_power_of_two();
    capacity.max_recv_sge = capacity.max_recv_sge.next_power_of_two();
    Ok(Ring {
        address: 0,
        entries: capacity.max_recv_wr,
        stride: capacity.max_recv_sge * SEGMENT_BYTES as u32,
    })
}

/// `set_user_sq_size`.
fn send_ring(request: &mlx4_ib_create_qp) -> Result<Ring> {
    let strides = BLOCK_BYTES.ilog2()..=MAX_SEND_WQE_BYTES.next_power_of_two().ilog2();
    require(u32::from(request.log_sq_bb_count) <= MAX_QUEUE_ENTRIES.ilog2(), Errno::INVAL)?;
    require(strides.contains(&request.log_sq_stride.into()), Errno::INVAL)?;
    Ok(Ring { address: 0, entries: 1 << request.log_sq_bb_count, stride: 1 << request.log_sq_stride })
}

impl Context {
    /// `mlx4_ib_alloc_ucontext`.
    pub fn open(call: &mut Call) -> Result<Self> {
        let page = rustix::param::page_size();
        call.arguments.whole_driver_respond(&mlx4_ib_alloc_ucontext_resp {
            dev_caps: MLX4_USER_DEV_CAP_LARGE_CQE,
            qp_tab_size: MAX_QUEUES as u32,
            bf_reg_size: BLUEFLAME_BYTES as u16,
            bf_regs_per_page: (page / BLUEFLAME_BYTES) as u16,
            cqe_size: cqe_bytes(call),
        })?;
        let mut allocate = || call.machine.host.local.pages.allocate(page);
        Ok(Self { uar: allocate()?, blueflame: allocate()?, clock: allocate()? })
    }
}

impl Driver for Context {
    /// `mlx4_ib_query_device`, which answers with as many whole fields as fit.
    fn query_device(&mut self, call: &mut Call) -> Result<()> {
        let (request, room) = (call.arguments.driver_bytes(), call.arguments.driver_capacity());
        require(request.is_empty() || request.starts_with(&[0; 8]), Errno::INVAL)?;
        let length = [48, 40, 20, 16].into_iter().find(|&end| end <= room).unwrap_or(8);
        let response = mlx4_uverbs_ex_query_device_resp {
            comp_mask: if length > 8 { MLX4_IB_QUERY_DEV_RESP_MASK_CORE_CLOCK_OFFSET } else { 0 },
            response_length: length as u32,
            hca_core_clock_offset: CLOCK_OFFSET as u64,
            ..Default::default()
        };
        call.arguments.driver_respond(&response.as_bytes()[..length]);
        Ok(())
    }

    /// `mlx4_ib_mmap`.
    fn mmap(&mut self, _: &mut Call, request: &MapRequest) -> Result<Arc<Pages>> {
        let size = rustix::param::page_size();
        let pages = match request.offset / size as u64 {
            page::UAR => self.uar.clone(),
            page::BLUEFLAME => self.blueflame.clone(),
            page::CLOCK => {
                require(!request.protection.intersects(ProtFlags::WRITE | ProtFlags::EXEC), Errno::PERM)?;
                self.tick();
                self.clock.clone()
            }
            _ => return Err(Errno::INVAL),
        };
        require(request.length.next_multiple_of(size) == size, Errno::INVAL).map(|()| pages)
    }

    fn tick(&mut self) {
        self.clock.words()[CLOCK_OFFSET / 8].store((cycles() & CLOCK_MASK).to_be(), Relaxed);
    }

    fn alloc_pd(&mut self, call: &mut Call, number: u32) -> Result<()> {
        call.arguments.whole_driver_respond(&number)
    }

    /// `mlx4_ib_rereg_user_mr`: pages that were pinned for reading stay so.
    fn change_key(&mut self, old: &Key, new: &Key) -> Result<()> {
        require(old.pinned_for_writing || !new.access.needs_writable_pages(), Errno::PERM)
    }

    /// `mlx4_ib_dev_ops` has no `create_user_ah`.
    fn create_ah(&mut self, _: &mut Call, _: &Path) -> Result<()> {
        Err(Errno::OPNOTSUPP)
    }

    /// `mlx4_ib_create_cq`.
    fn create_cq(&mut self, call: &mut Call, number: u32, cq: &mut Cq, entries: u32) -> Result<u32> {
        require((1..MAX_CQ_ENTRIES).contains(&entries), Errno::INVAL)?;
        require(cq.flags & !IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION == 0, Errno::INVAL)?;
        let request: mlx4_ib_create_cq = call.arguments.whole_driver_request()?;
        cq.ring = cq_ring(call, request.buf_addr, entries)?;
        (cq.record, cq.doorbell) = (pin_record(call, request.db_addr)?, self.uar.address());
        call.keep(self.uar.clone());
        init_cqes(call, &cq.ring, 0)?;
        call.arguments.whole_driver_respond(&number)?;
        Ok(cq.ring.entries - 1)
    }

    /// `mlx4_ib_resize_cq`.
    fn resize_cq(&mut self, call: &mut Call, number: u32, entries: u32) -> Result<u32> {
        let old = call.machine.fabric.cqs[number];
        require((1..MAX_CQ_ENTRIES).contains(&entries), Errno::INVAL)?;
        if (entries + 1).next_power_of_two() == old.ring.entries {
            return Ok(old.ring.entries - 1);
        }
        let request: mlx4_ib_resize_cq = call.arguments.whole_driver_request()?;
        let ring = cq_ring(call, request.buf_addr, entries)?;
        init_cqes(call, &ring, old.produced.wrapping_add(1))?;
        connectx::resize(call, number, ring, cqe::resized(&old)).map(|()| ring.entries - 1)
    }

    /// `mlx4_ib_create_srq`.
    fn create_srq(&mut self, call: &mut Call, number: u32, srq: &mut Srq) -> Result<()> {
        require(srq.max_wr < MAX_QUEUE_ENTRIES && srq.max_sge < MAX_SGES, Errno::INVAL)?;
        let request: mlx4_ib_create_srq = call.arguments.whole_driver_request()?;
        connectx::lay_out_srq(srq, request.buf_addr);
        call.pin(request.buf_addr, srq.queue.ring.bytes(), false)?;
        srq.queue.record = pin_record(call, request.db_addr)?;
        call.arguments.whole_driver_respond(&number)
    }

    /// `_mlx4_ib_create_qp` and `create_qp_common`. An XRC target has no queues of the program's.
    fn create_qp(&mut self, call: &mut Call, _: u32, qp: &mut Qp) -> Result<()> {
        require(qp.create_flags & !IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK == 0, Errno::OPNOTSUPP)?;
        if qp.transport == Transport::XrcReceive {
            return Ok(());
        }
        let request: mlx4_ib_create_qp = call.arguments.whole_driver_request()?;
        let (receives, sends) = (receive_ring(qp, request.inl_recv_sz)?, send_ring(&request)?);
        call.pin(request.buf_addr, receives.bytes() + sends.bytes(), false)?;
        // The ring with the larger slots comes first.
        let offsets = if receives.stride > sends.stride { (0, receives.bytes()) } else { (sends.bytes(), 0) };
        qp.receive.ring = Ring { address: request.buf_addr + offsets.0, ..receives };
        qp.send.ring = Ring { address: request.buf_addr + offsets.1, ..sends };
        if receives.entries != 0 {
            qp.receive.record = pin_record(call, request.db_addr)?;
        }
        qp.send.doorbell = self.uar.address();
        call.keep(self.uar.clone());
        call.keep(self.blueflame.clone());
        let prefetches = call.machine.fabric.settings.read_ahead && request.sq_no_prefetch == 0;
        let flags = if prefetches { QpContext::PREFETCHES } else { 0 };
        qp.nic.set(QpContext { blueflame: self.blueflame.address(), flags });
        Ok(())
    }

    /// `_mlx4_ib_modify_qp` checks only what all drivers do.
    fn modify_qp(&mut self, call: &mut Call, _: u32, qp: &mut Qp, change: Change) -> Result<()> {
        if change.mask.contains(Mask::PORT) {
            let (context, port) = (qp.nic.get::<QpContext>(), call.nic().port(qp.attributes.port_num)?);
            let link = if port.infiniband { QpContext::INFINIBAND } else { 0 };
            qp.nic.set(QpContext { flags: context.flags & !QpContext::INFINIBAND | link, ..context });
        }
        Ok(())
    }

    fn query_qp(&mut self, qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {
        connectx::query_qp(qp, response);
    }
}
