//! Making, resizing and arming a CQ.

use ferroce_kernel_abi::mlx4::*;
use ferroce_kernel_abi::uverbs::IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
use ferroce_verbs_abi::{IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, IBV_WC_EX_WITH_SL, IBV_WC_EX_WITH_SLID};
use libc::{EINVAL, EOPNOTSUPP};

use super::decode::{CqRing, Format};
use super::{BUFFER, Mlx4};
use crate::hw::{DmaSource, RecordKind, Register, barrier};
use crate::nic::connectx::{CqRecord, cq_entries};
use crate::nic::{CompletionQueue, CqSpec, NewCq, Notifier, ResizeCq};
use crate::queue::CqeRing;
use crate::uverbs::DriverData;
use crate::{Error, Result, decline, refuse};

const MOST_COMPLETIONS: u32 = (1 << 22) - 1;

pub struct Cq {
    record: CqRecord,
    doorbell: &'static Register<u64>,
    /// Its number, as a doorbell has it.
    identity: u32,
}

/// The firmware sets the owner bits when it is given the ring.
fn new_ring(nic: &Mlx4, memory: DmaSource, entries: u32) -> Result<CqeRing<Format>> {
    let buffer = memory.pages(entries as usize * nic.cqe_bytes as usize, BUFFER)?;
    CqeRing::new(buffer, entries, nic.cqe_bytes)
}

pub fn create(nic: &'static Mlx4, spec: CqSpec) -> Result<NewCq<Mlx4>> {
    if spec.fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0
        && spec.fields & (IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL) != 0
    {
        return Err(decline!(
            nic.device,
            EOPNOTSUPP,
            "this NIC puts a timestamp where the source LID and the SL would be: ask for one or the others."
        ));
    }
    if spec.command.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0 {
        return Err(decline!(nic.device, EOPNOTSUPP, "this NIC cannot ignore the overrun of a CQ."));
    }
    let ring = new_ring(nic, spec.memory, cq_entries(spec.entries, MOST_COMPLETIONS)?)?;
    let record = CqRecord::new(spec.memory.record(RecordKind::Polled(8), BUFFER)?, 1)?;
    let request = mlx4_ib_create_cq { buf_addr: ring.address(), db_addr: record.address() };
    let (mut answer, entries) = (mlx4_ib_create_cq_resp::default(), ring.entries() - 1);
    let (object, _) = spec.command.submit(entries, DriverData::new(&request, &mut answer))?;
    let queue = CqRing { ring, dbrec: record.consumer_index() };
    Ok(NewCq {
        object,
        entries,
        cq: Cq { record, doorbell: &nic.cq_doorbell, identity: answer.cqn.to_be() },
        queue,
    })
}

pub fn resize(
    nic: &Mlx4,
    ResizeCq { handle, queue, consumer_index, entries, memory }: ResizeCq<'_, Mlx4>,
) -> Result<u32> {
    let (room, waiting) = (cq_entries(entries, MOST_COMPLETIONS)? - 1, queue.ring.waiting(*consumer_index));
    if room == queue.ring.entries() - 1 {
        return Ok(room);
    }
    // The kernel leaves this check to us.
    if waiting > room {
        return Err(refuse!(
            nic.device,
            EINVAL,
            "a CQ in which {waiting} completions wait cannot shrink to {entries}."
        ));
    }
    queue.release(*consumer_index);
    let ring = new_ring(nic, memory, room + 1)?;
    let request = mlx4_ib_resize_cq { buf_addr: ring.address() };
    nic.device.kernel.resize_cq(handle, room, DriverData::new(&request, &mut ()))?;
    let moved = queue
        .ring
        .move_to(ring, consumer_index, |owner_kind| owner_kind & cqe_kind::MASK == cqe_kind::RESIZED);
    queue.release(*consumer_index);
    if moved { Ok(room) } else { Err(Error::BAD_ANSWER) }
}

impl Notifier for Cq {
    #[inline(always)]
    fn arm(&self, solicited_only: bool) -> Result<()> {
        let request = self.record.request_event(if solicited_only { ARM_SOLICITED } else { ARM_ANY });
        let (command, consumed) = (request & !LOW_24_BITS.to_be(), request & LOW_24_BITS.to_be());
        barrier::to_device();
        self.doorbell.write(u64::from(consumed) << 32 | u64::from(command | self.identity));
        Ok(())
    }

    fn event(&self) {
        self.record.count_event();
    }
}
