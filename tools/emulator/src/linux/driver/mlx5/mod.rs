//! Linux's `mlx5_ib` (drivers/infiniband/hw/mlx5): a context, and the commands that are not about queues (main.c,
//! dm.c, mr.c).

mod queues;
mod uar;

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_kernel_abi::mlx5::*;
use ferroce_kernel_abi::uverbs::*;
use rustix::mm::ProtFlags;
use rustix::time::{ClockId, clock_gettime};
use zerocopy::IntoBytes;

use self::uar::{Uars, uars_per_page};
use super::{Driver, Module, connectx};
use crate::device::model::connectx::{BLUEFLAME_BYTES, NANOSECONDS_PER_CYCLE, cycles};
use crate::device::model::cx5::*;
use crate::fabric::{Access, Cq, Key, KeyKind, Linux, MAX_QUEUES, Path, Qp, Srq};
use crate::linux::descriptors::MapRequest;
use crate::linux::pages::Pages;
use crate::linux::uverbs::{Attribute as A, Call, Change, Method, cleared_from};
use crate::{Errno, Result, require};

/// `MLX5_IB_MMAP_OFFSET_START` in mlx5_ib.h: the `mmap` command of the pages that methods allocate.
const MMAP_ALLOCATED: u32 = 9;
/// Where `struct mlx5_init_seg` has `internal_timer_h`, within its page.
const CLOCK_OFFSET: u64 = 0;
/// `MLX5_MEMIC_BASE_SIZE`, and the logarithm of the largest alignment.
const DEVICE_MEMORY_UNIT: u64 = 64;
const MAX_LOG_ALIGNMENT: u32 = 12;

pub(super) static MODULE: Module =
    Module { methods: METHODS, has_command: |_, _| true, open: |call| Ok(Box::new(Context::open(call)?)) };

#[rustfmt::skip]
static METHODS: &[Method] = &[
    Method::of_driver(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, &[
        A::output_from(MLX5_IB_ATTR_QUERY_CONTEXT_RESP_UCTX, size_of::<mlx5_ib_alloc_ucontext_resp>()),
    ]),
    Method::of_driver(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, &[
        A::input(MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX, 4).optional().since(Linux::V6_12),
    ]),
    Method::of_driver(UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC, &[
        A::output(MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET, 8),
        A::output(MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX, 2).optional(),
        A::input(MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE, 8).optional(),
    ]),
    Method::of_driver(UVERBS_OBJECT_DM, MLX5_IB_METHOD_DM_QUERY, &[
        A::object(MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE),
        A::output(MLX5_IB_ATTR_QUERY_DM_RESP_START_OFFSET, 8),
        A::output(MLX5_IB_ATTR_QUERY_DM_RESP_PAGE_INDEX, 2),
        A::output(MLX5_IB_ATTR_QUERY_DM_RESP_LENGTH, 8),
    ]).since(Linux::V6_1),
    Method::of_driver(UVERBS_OBJECT_PD, MLX5_IB_METHOD_PD_QUERY, &[
        A::object(MLX5_IB_ATTR_QUERY_PD_HANDLE),
        A::output(MLX5_IB_ATTR_QUERY_PD_RESP_PDN, 4),
    ]),
    Method::of_driver(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC, &[
        A::created(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE),
        A::input(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, 8),
        A::output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, 4),
        A::output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, 4),
        A::output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, 8),
    ]),
    Method::of_driver(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY, &[
        A::object(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE),
    ]),
];

/// `struct mlx5_ib_ucontext`.
struct Context {
    cqe_version: u8,
    uars: Uars,
    clock: Arc<Pages>,
    clock_information: Arc<Pages>,
    /// Each allocation and its length, by its index in `mmap` offsets.
    device_memory: BTreeMap<u32, (Arc<Pages>, u64)>,
}

impl Context {
    /// `mlx5_ib_alloc_ucontext`.
    pub fn open(call: &mut Call) -> Result<Self> {
        let length = call.arguments.driver_bytes().len();
        let first_version = length == size_of::<mlx5_ib_alloc_ucontext_req>();
        require(
            first_version || length >= offset_of!(mlx5_ib_alloc_ucontext_req_v2, max_cqe_version),
            Errno::INVAL,
        )?;
        let request: mlx5_ib_alloc_ucontext_req_v2 = call.arguments.driver_request();
        require(request.flags & !MLX5_IB_ALLOC_UCTX_DEVX == 0 && request.comp_mask == 0, Errno::OPNOTSUPP)?;
        require((request.reserved0, request.reserved1, request.reserved2) == (0, 0, 0), Errno::OPNOTSUPP)?;
        let registers = request.total_num_bfregs.wrapping_add(request.total_num_bfregs % 2);
        require(request.num_low_latency_bfregs <= registers.wrapping_sub(1), Errno::INVAL)?;
        // `mlx5_ib_devx_create` in devx.c, on firmware without user contexts.
        require(request.flags == 0, Errno::INVAL)?;
        let dynamic = request.lib_caps & u64::from(MLX5_LIB_CAP_DYN_UAR) != 0;
        let context = Self {
            cqe_version: request.max_cqe_version.min(1),
            uars: if dynamic { Uars::default() } else { Uars::with_static_registers(call, &request)? },
            clock: call.machine.host.local.pages.allocate(8)?,
            clock_information: clock_information(call)?,
            device_memory: BTreeMap::new(),
        };
        let response = context.describe(call, call.arguments.driver_capacity());
        call.arguments.driver_respond(&response);
        Ok(context)
    }

    /// `set_ucontext_resp`.
    fn describe(&self, call: &Call, room: usize) -> mlx5_ib_alloc_ucontext_resp {
        let only = |condition: bool, bits: u32| if condition { bits } else { 0 };
        let fixed = self.uars.fixed.as_ref();
        mlx5_ib_alloc_ucontext_resp {
            qp_tab_size: MAX_QUEUES as u32,
            bf_reg_size: BLUEFLAME_BYTES as u32,
            tot_bfregs: fixed.map_or(0, |fixed| fixed.count()),
            cache_line_size: call.machine.fabric.settings.cache_line,
            max_sq_desc_sz: MAX_SEND_WQE_BYTES as u16,
            max_rq_desc_sz: MAX_RECEIVE_WQE_BYTES as u16,
            max_send_wqebb: MAX_QUEUE_ENTRIES,
            max_recv_wr: MAX_QUEUE_ENTRIES,
            max_srq_recv_wr: MAX_QUEUE_ENTRIES,
            num_ports: call.nic().port_count.into(),
            flow_action_flags: 0,
            comp_mask: MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_DUMP_FILL_MKEY
                | MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE
                | only(uars_per_page() == 1, MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET)
                | only(call.linux() >= Linux::V6_12, MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_MKEY_UPDATE_TAG),
            response_length: room.min(size_of::<mlx5_ib_alloc_ucontext_resp>()) as u32,
            cqe_version: self.cqe_version,
            cmds_supp_uhw: (MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH) as u8,
            eth_min_inline: only(!call.nic().ports[0].infiniband, MLX5_USER_INLINE_MODE_NONE) as u8,
            clock_info_versions: 1 << MLX5_IB_CLOCK_INFO_V1,
            hca_core_clock_offset: CLOCK_OFFSET,
            log_uar_size: UAR_BYTES.ilog2(),
            num_uars_per_page: uars_per_page(),
            num_dyn_bfregs: fixed.map_or(0, |fixed| fixed.dynamic_count()),
            dump_fill_mkey: NULL_KEY,
        }
    }

    fn allocate_uar(&mut self, call: &mut Call) -> Result<()> {
        let kind: u32 = call.arguments.constant(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE)?;
        require(
            matches!(kind, MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF | MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC),
            Errno::OPNOTSUPP,
        )?;
        let (number, page) = (self.uars.allocate(call)?, rustix::param::page_size());
        // `mlx5_entry_to_mmap_offset`: the command lies between the two bytes of the index.
        let offset =
            u64::from(number >> 8 << 16 | MMAP_ALLOCATED << MMAP_COMMAND_SHIFT | number & 0xff) * page as u64;
        let handle = call.insert(MLX5_IB_OBJECT_UAR, number);
        call.arguments.put_created(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, handle);
        call.arguments.put(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &number);
        call.arguments.put(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset);
        call.arguments.put(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &(page as u32));
        Ok(())
    }

    fn query_device_memory(&mut self, call: &mut Call) -> Result<()> {
        let index =
            call.number(UVERBS_OBJECT_DM, call.arguments.need_handle(MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE)?)?;
        let (_, length) = self.device_memory.get(&index).ok_or(Errno::INVAL)?;
        call.arguments.put(MLX5_IB_ATTR_QUERY_DM_RESP_START_OFFSET, &0u64);
        call.arguments.put(MLX5_IB_ATTR_QUERY_DM_RESP_PAGE_INDEX, &(index as u16));
        call.arguments.put(MLX5_IB_ATTR_QUERY_DM_RESP_LENGTH, length);
        Ok(())
    }
}

/// The page that relates the NIC's cycles to the time of day. Its factor is exact, so it never goes stale.
fn clock_information(call: &mut Call) -> Result<Arc<Pages>> {
    const SHIFT: u32 = 8;
    let time = clock_gettime(ClockId::Realtime);
    let information = mlx5_ib_clock_info {
        nsec: time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64,
        cycles: cycles(),
        mult: (NANOSECONDS_PER_CYCLE as u32) << SHIFT,
        shift: SHIFT,
        mask: u64::MAX >> 11,
        overflow_period: u32::MAX.into(),
        ..Default::default()
    };
    let page = call.machine.host.local.pages.allocate(size_of_val(&information))?;
    for (word, bytes) in page.words().iter().zip(information.as_bytes().as_chunks().0) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
    Ok(page)
}

impl Driver for Context {
    fn query_context(&mut self, call: &mut Call) -> Result<()> {
        let response = self.describe(call, call.arguments.capacity(MLX5_IB_ATTR_QUERY_CONTEXT_RESP_UCTX));
        call.arguments.put_padded(MLX5_IB_ATTR_QUERY_CONTEXT_RESP_UCTX, &response);
        Ok(())
    }

    /// `mlx5_ib_query_device`. All that this response could offer belongs to raw Ethernet or to DEVX.
    fn query_device(&mut self, call: &mut Call) -> Result<()> {
        let room = call.arguments.driver_capacity();
        require((room == 0 || room >= 8) && cleared_from(call.arguments.driver_bytes(), 0), Errno::INVAL)?;
        let known = match call.linux() {
            Linux::V5_10 => offset_of!(mlx5_ib_query_device_resp, dci_streams_caps),
            Linux::V6_1 => offset_of!(mlx5_ib_query_device_resp, reserved),
            Linux::V6_12 => size_of::<mlx5_ib_query_device_resp>(),
        };
        let response =
            mlx5_ib_query_device_resp { response_length: room.min(known) as u32, ..Default::default() };
        call.arguments.driver_respond(&response.as_bytes()[..known]);
        Ok(())
    }

    /// `mlx5_ib_mmap`.
    fn mmap(&mut self, call: &mut Call, request: &MapRequest) -> Result<Arc<Pages>> {
        let page = rustix::param::page_size();
        let offset = request.offset / page as u64;
        let (command, low) = ((offset >> MMAP_COMMAND_SHIFT & 0xff) as u32, (offset & 0xff) as u32);
        let index = low | ((offset >> 16 & 0xff) as u32) << 8;
        let length = request.length.next_multiple_of(page);
        if command == MLX5_IB_MMAP_DEVICE_MEM {
            let (pages, _) = self.device_memory.get(&index).ok_or(Errno::INVAL)?;
            return require(length == size_of_val(pages.words()), Errno::INVAL).map(|()| pages.clone());
        }
        require(command != MLX5_IB_MMAP_GET_CONTIGUOUS_PAGES, Errno::NOSYS)?;
        require(length == page, Errno::INVAL)?;
        let read_only = require(!request.protection.contains(ProtFlags::WRITE), Errno::PERM);
        match command {
            MLX5_IB_MMAP_REGULAR_PAGE | MLX5_IB_MMAP_WC_PAGE | MLX5_IB_MMAP_NC_PAGE => {
                self.uars.map_static(call, low, false)
            }
            MLX5_IB_MMAP_ALLOC_WC => self.uars.map_static(call, index, true),
            MMAP_ALLOCATED => self.uars.page(index),
            MLX5_IB_MMAP_CORE_CLOCK => {
                read_only.and(require(page == UAR_BYTES, Errno::OPNOTSUPP))?;
                self.tick();
                Ok(self.clock.clone())
            }
            MLX5_IB_MMAP_CLOCK_INFO => {
                require(low == MLX5_IB_CLOCK_INFO_V1, Errno::OPNOTSUPP).and(read_only)?;
                Ok(self.clock_information.clone())
            }
            _ => Err(Errno::INVAL),
        }
    }

    fn tick(&mut self) {
        self.clock.words()[CLOCK_OFFSET as usize / 8].store(cycles().to_be(), Relaxed);
    }

    fn alloc_pd(&mut self, call: &mut Call, number: u32) -> Result<()> {
        call.arguments.whole_driver_respond(&mlx5_ib_alloc_pd_resp { pdn: number })
    }

    /// `mlx5_ib_reg_dm_mr` and `mlx5_ib_alloc_mw`.
    fn create_key(&mut self, call: &mut Call, key: &mut Key) -> Result<()> {
        if key.kind == KeyKind::DeviceMemory {
            let remote = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
            require((remote | Access::LOCAL_WRITE | Access::ZERO_BASED).contains(key.access), Errno::INVAL)?;
        }
        if key.is_window() {
            let request: mlx5_ib_alloc_mw = call.arguments.driver_request();
            let unknown = offset_of!(mlx5_ib_alloc_mw, reserved1);
            require(
                request.comp_mask == 0 && cleared_from(call.arguments.driver_bytes(), unknown),
                Errno::OPNOTSUPP,
            )?;
            let response_length = call.arguments.driver_capacity().min(8) as u32;
            call.arguments.driver_respond(&[0, response_length]);
        }
        Ok(())
    }

    /// `mlx5_ib_alloc_dm` and `mlx5_cmd_alloc_memic`.
    fn alloc_device_memory(
        &mut self,
        call: &mut Call,
        length: u64,
        log_alignment: u32,
    ) -> Result<(u32, Arc<Pages>)> {
        let kind: u32 = call.arguments.constant(MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE)?;
        require(kind == MLX5_IB_UAPI_DM_TYPE_MEMIC, Errno::OPNOTSUPP)?;
        require(length > 0 && log_alignment <= MAX_LOG_ALIGNMENT, Errno::INVAL)?;
        let lengths =
            self.device_memory.values().map(|(_, length)| length.next_multiple_of(DEVICE_MEMORY_UNIT));
        require(length <= DEVICE_MEMORY_BYTES - lengths.sum::<u64>(), Errno::NOMEM)?;
        let index = (0..).find(|index| !self.device_memory.contains_key(index)).ok_or(Errno::NOMEM)?;
        let pages = call.machine.host.local.pages.allocate(length as usize)?;
        self.device_memory.insert(index, (pages.clone(), length));
        call.arguments.put(MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET, &0u64);
        call.arguments.put(MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX, &(index as u16));
        Ok((index, pages))
    }

    /// `mlx5_ib_create_ah` in ah.c.
    fn create_ah(&mut self, call: &mut Call, path: &Path) -> Result<()> {
        if !call.nic().port(path.port)?.infiniband {
            let length = offset_of!(mlx5_ib_create_ah_resp, reserved);
            require(call.arguments.driver_capacity() >= length, Errno::INVAL)?;
            let response = mlx5_ib_create_ah_resp {
                response_length: length as u32,
                dmac: path.destination_mac,
                reserved: [0; 6],
            };
            call.arguments.driver_respond(&response.as_bytes()[..length]);
        }
        queues::check_rate(call.arguments.request::<ib_uverbs_create_ah>()?.attr.static_rate)
    }

    fn create_cq(&mut self, call: &mut Call, number: u32, cq: &mut Cq, entries: u32) -> Result<u32> {
        queues::create_cq(self, call, number, cq, entries)
    }

    fn resize_cq(&mut self, call: &mut Call, number: u32, entries: u32) -> Result<u32> {
        queues::resize_cq(call, number, entries)
    }

    fn create_srq(&mut self, call: &mut Call, number: u32, srq: &mut Srq) -> Result<()> {
        queues::create_srq(self, call, number, srq)
    }

    fn create_qp(&mut self, call: &mut Call, _: u32, qp: &mut Qp) -> Result<()> {
        queues::create_qp(self, call, qp)
    }

    fn modify_qp(&mut self, call: &mut Call, _: u32, qp: &mut Qp, change: Change) -> Result<()> {
        queues::modify_qp(call, qp, change)
    }

    fn query_qp(&mut self, qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {
        queues::query_qp(qp, response);
    }

    fn invoke(&mut self, call: &mut Call) -> Result<()> {
        match (call.arguments.object, call.arguments.method) {
            (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC) => self.allocate_uar(call),
            (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY) => {
                let handle = call.arguments.need_handle(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)?;
                call.destroy(self, MLX5_IB_OBJECT_UAR, handle).map(drop)
            }
            (UVERBS_OBJECT_DM, MLX5_IB_METHOD_DM_QUERY) => self.query_device_memory(call),
            (UVERBS_OBJECT_PD, MLX5_IB_METHOD_PD_QUERY) => {
                let handle = call.arguments.need_handle(MLX5_IB_ATTR_QUERY_PD_HANDLE)?;
                call.arguments
                    .put(MLX5_IB_ATTR_QUERY_PD_RESP_PDN, &call.objects.get(UVERBS_OBJECT_PD, handle)?.number);
                Ok(())
            }
            _ => Err(Errno::PROTONOSUPPORT),
        }
    }

    fn release(&mut self, call: &mut Call, kind: u32, number: u32) {
        match (kind, &mut self.uars.fixed) {
            (MLX5_IB_OBJECT_UAR, _) => self.uars.free(number),
            (UVERBS_OBJECT_DM, _) => drop(self.device_memory.remove(&number)),
            (UVERBS_OBJECT_QP, Some(fixed)) => {
                if let Some(register) =
                    call.machine.fabric.qps[number].nic.get::<QueueContext>().register.checked_sub(1)
                {
                    fixed.count_user(register, -1);
                }
            }
            _ => {}
        }
    }
}
