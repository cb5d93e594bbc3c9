//! Making and arming a CQ.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use ferroce_kernel_abi::hns::*;

use super::decode::CqRing;
use super::{BUFFER, Hns};
use crate::hw::{DoorbellRecord, RecordKind, Register, heap};
use crate::nic::{CqSpec, NewCq, Notifier};
use crate::queue::CqeRing;
use crate::report::check_size;
use crate::uverbs::DriverData;
use crate::{Result, decline};

const FEWEST_ENTRIES: u32 = 64;

pub struct Cq {
    dbrec: DoorbellRecord,
    doorbell: &'static Register<u64>,
    number: u32,
    /// An arming doorbell has the consumer index, and one more bit for its lap.
    index_bits: u8,
    /// Tells the NIC which event an arming doorbell follows.
    sequence: AtomicU8,
}

pub fn create(nic: &'static Hns, spec: CqSpec) -> Result<NewCq<Hns>> {
    check_size(nic.device, "a CQ's cqe", spec.entries, nic.limits.max_cqe.min(1 << 23))?;
    if spec.command.flags != 0 {
        return Err(decline!(nic.device, libc::EOPNOTSUPP, "this device cannot ignore the overrun of a CQ."));
    }
    let entries = spec.entries.next_power_of_two().max(FEWEST_ENTRIES);
    let stride = if nic.agreed.cqe_size >= 64 { 64 } else { 32 };
    let ring = CqeRing::new(spec.memory.pages(entries as usize * stride as usize, BUFFER)?, entries, stride)?;
    let dbrec = spec.memory.record(RecordKind::Polled(4), BUFFER)?.record(0)?;
    let request = hns_roce_ib_create_cq {
        buf_addr: ring.address(),
        db_addr: dbrec.address(),
        cqe_size: stride,
        reserved: 0,
    };
    let mut answer = hns_roce_ib_create_cq_resp::default();
    let (object, granted) = spec.command.submit(entries, DriverData::new(&request, &mut answer))?;

    let (doorbell, number) = (&nic.doorbell, answer.cqn as u32);
    let reads_record = answer.cap_flags & u64::from(HNS_ROCE_CQ_FLAG_RECORD_DB) != 0;
    let consuming = (!reads_record).then(|| heap::boxed((doorbell, number))).transpose()?;
    let (index_bits, sequence) = (entries.ilog2() as u8 + 1, AtomicU8::new(1));
    Ok(NewCq {
        object,
        entries: granted,
        cq: Cq { dbrec: dbrec.clone(), doorbell, number, index_bits, sequence },
        queue: CqRing { ring, dbrec, doorbell: consuming },
    })
}

impl Notifier for Cq {
    #[inline(always)]
    fn arm(&self, solicited_only: bool) -> Result<()> {
        // The record has the consumer index, so arming needs no lock.
        let parameter = self.dbrec.load() & !(u32::MAX << self.index_bits)
            | u32::from(self.sequence.load(Relaxed) & 3) << ring::SEQUENCE_SHIFT
            | if solicited_only { ring::SOLICITED } else { 0 };
        self.doorbell.write(Doorbell::word(ring::ARM, self.number, parameter));
        Ok(())
    }

    fn event(&self) {
        self.sequence.fetch_add(1, Relaxed);
    }
}
