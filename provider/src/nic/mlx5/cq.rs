//! Making, resizing and arming a CQ.

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::{IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
use libc::EINVAL;

use super::clock::Conversion;
use super::decode::{CqRing, Format};
use super::{CQ_RING, Mlx5, RECORD};
use crate::ffi::settings;
use crate::hw::heap::CACHE_LINE;
use crate::hw::{DmaSource, RecordKind, Register, barrier};
use crate::nic::connectx::{CqRecord, cq_entries};
use crate::nic::{CompletionQueue, CqSpec, NewCq, Notifier, ResizeCq};
use crate::queue::CqeRing;
use crate::uverbs::DriverData;
use crate::{Error, Result, refuse};

pub struct Cq {
    record: CqRecord,
    doorbell: &'static Register<u64>,
    /// Its number, as a doorbell has it.
    identity: u64,
    /// None where the NIC stamps completions with the time of day itself.
    conversion: Option<Conversion>,
}

fn new_ring(memory: DmaSource, entries: u32, stride: u32) -> Result<CqeRing<Format>> {
    let buffer = memory.pages(entries as usize * stride as usize, CQ_RING)?;
    CqeRing::new(buffer, entries, stride)
}

pub fn create(nic: &'static Mlx5, spec: CqSpec) -> Result<NewCq<Mlx5>> {
    let stride = match settings::text(c"MLX5_CQE_SIZE") {
        None | Some(b"64") => 64,
        Some(b"128") => 128,
        Some(other) => {
            let other = other.escape_ascii();
            return Err(refuse!(nic.device, EINVAL, "MLX5_CQE_SIZE is \"{other}\", not 64 or 128."));
        }
    };
    let wall_clock = spec.fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK != 0;
    let real_time = wall_clock
        && spec.fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP == 0
        && nic.has(MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS);
    let conversion = (wall_clock && !real_time).then(|| nic.clocks.conversion(nic)).transpose()?;

    let ring = new_ring(spec.memory, cq_entries(spec.entries, LOW_24_BITS)?, stride)?;
    let record = CqRecord::new(spec.memory.record(RecordKind::Polled(CACHE_LINE), RECORD)?, 0)?;
    let (doorbell, uar) = nic.uars.for_cq();
    // The index outgrew its field in the command, so later kernels take it as an attribute.
    let short_uar = u16::try_from(uar).ok();
    let flags = short_uar.map_or(0, |_| MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX)
        | if real_time { MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS } else { 0 };
    let request = mlx5_ib_create_cq {
        buf_addr: ring.address(),
        db_addr: record.address(),
        cqe_size: stride,
        flags: flags as u16,
        uar_page_index: short_uar.unwrap_or(0),
        ..Default::default()
    };
    let long_uar = short_uar.is_none().then_some((MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX, uar));
    let (mut answer, entries) = (mlx5_ib_create_cq_resp::default(), ring.entries() - 1);
    let (object, _) = spec.command.submit_with(entries, DriverData::new(&request, &mut answer), long_uar)?;

    let queue = CqRing { ring, dbrec: record.consumer_index() };
    Ok(NewCq {
        object,
        entries,
        cq: Cq { record, doorbell, identity: u64::from(answer.cqn).to_be(), conversion },
        queue,
    })
}

pub fn resize(
    nic: &Mlx5,
    ResizeCq { handle, queue, consumer_index, entries, memory }: ResizeCq<'_, Mlx5>,
) -> Result<u32> {
    let entries = cq_entries(entries, LOW_24_BITS)?;
    if entries == queue.ring.entries() {
        return Ok(entries - 1);
    }
    // The NIC counts the waiting entries from the record, which `ibv_next_poll` leaves behind.
    queue.release(*consumer_index);
    let ring = new_ring(memory, entries, queue.ring.stride())?;
    let request =
        mlx5_ib_resize_cq { buf_addr: ring.address(), cqe_size: ring.stride() as u16, ..Default::default() };
    nic.device.kernel.resize_cq(handle, entries - 1, DriverData::new(&request, &mut ()))?;
    let moved = queue.ring.move_to(ring, consumer_index, |kind_owner| kind_owner >> 4 == cqe_kind::RESIZED);
    queue.release(*consumer_index);
    if moved { Ok(entries - 1) } else { Err(Error::BAD_ANSWER) }
}

impl Notifier for Cq {
    #[inline(always)]
    fn arm(&self, solicited_only: bool) -> Result<()> {
        let request = self.record.request_event(if solicited_only { ARM_SOLICITED } else { 0 });
        barrier::write_combining();
        self.doorbell.write(self.identity | u64::from(request));
        barrier::write_combining();
        Ok(())
    }

    fn event(&self) {
        self.record.count_event();
    }

    fn wall_clock(&self, timestamp: u64) -> u64 {
        match self.conversion {
            Some(conversion) => conversion.nanoseconds(timestamp),
            None => timestamp,
        }
    }
}
