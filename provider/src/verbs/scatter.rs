//! Copying a short message that the NIC left in a CQE to where the NIC would have written it.

use ferroce_verbs_abi::*;

use super::decode::Posted;
use crate::Result;
use crate::device::{CpuAddress, LkeyMap};
use crate::hw::{Mapping, barrier};
use crate::nic::{CqeData, Nic, ReceiveWqes, WqeReader};
use crate::queue::Opcodes;

/// Copies `length` bytes of `data` to the buffers of `request`, and returns the completion's status. It returns None if
/// the CQE cannot have that data.
#[inline(always)]
pub(super) fn to_request<N: Nic>(
    lkeys: &LkeyMap,
    data: CqeData<'_>,
    length: u32,
    request: &Posted<N>,
) -> Option<ibv_wc_status> {
    (length <= data.room).then_some(())?;
    // SAFETY: the program has posted these buffers for the NIC to write, and the request is not retired yet.
    Some(unsafe {
        match *request {
            Posted::Receive { qp, tail, .. } => {
                copy(lkeys, data, length, qp.nic.receives().sges(tail.wrapping_sub(1)))
            }
            Posted::Shared { srq, slot, .. } => copy(lkeys, data, length, srq.wqes.sges(slot)),
            Posted::Send { qp, wqe_index, .. } => {
                let (wqe, sges) = qp.nic.send(&qp.sq_tail.wrids, wqe_index)?;
                Opcodes::READ
                    .and(Opcodes::ATOMIC)
                    .has(wqe.opcode?)
                    .then(|| copy(lkeys, data, length, sges))?
            }
        }
    })
}

/// # Safety
/// The memory that `sges` name must be the driver's to write.
#[inline(always)]
unsafe fn copy(
    lkeys: &LkeyMap,
    mut data: CqeData<'_>,
    mut length: u32,
    mut sges: impl Iterator<Item = ibv_sge>,
) -> ibv_wc_status {
    while length != 0 {
        let Some(sge) = sges.next() else { return IBV_WC_LOC_LEN_ERR };
        let sge = ibv_sge { length: sge.length.min(length), ..sge };
        let address =
            if lkeys.may_list(sge.lkey) { translate(lkeys, &data, sge) } else { Ok(Some(sge.addr)) };
        match address {
            // SAFETY: the caller's promise, and this is the CPU's address of that memory.
            Ok(Some(address)) => unsafe {
                data.ring.copy_to(data.offset, address as *mut u8, sge.length as usize)
            },
            Ok(None) => {}
            Err(status) => return status,
        }
        (data.offset, length) = (data.offset + sge.length, length - sge.length);
    }
    IBV_WC_SUCCESS
}

/// The CPU's address of `sge`. If that is not in the process's memory, the data is dealt with here.
#[cold]
#[inline(never)]
fn translate(lkeys: &LkeyMap, data: &CqeData<'_>, sge: ibv_sge) -> Result<Option<u64>, ibv_wc_status> {
    match lkeys.translate(sge) {
        CpuAddress::Host(address) => Ok(Some(address)),
        CpuAddress::Null => Ok(None),
        CpuAddress::DeviceMemory(mapping, start) => {
            let bytes = (0..sge.length).map(|at| data.ring.entry::<1>(data.offset + at).load(0));
            write_device_memory(&mapping, start, bytes).map(|()| None).or(Err(IBV_WC_LOC_PROT_ERR))
        }
        CpuAddress::Unreachable => Err(IBV_WC_LOC_PROT_ERR),
    }
}

/// The NIC's memory takes only whole 32-bit words, so a word that the data covers in part is read first.
fn write_device_memory(
    mapping: &Mapping,
    mut at: usize,
    mut bytes: impl ExactSizeIterator<Item = u8>,
) -> Result<()> {
    while bytes.len() != 0 {
        let (start, skipped) = (at - at % 4, at % 4);
        let mut word =
            if skipped != 0 || bytes.len() < 4 { mapping.read32(start)?.to_ne_bytes() } else { [0; 4] };
        word[skipped..].iter_mut().zip(&mut bytes).for_each(|(place, byte)| *place = byte);
        mapping.write32(start, u32::from_ne_bytes(word))?;
        at = start + 4;
    }
    barrier::write_combining();
    Ok(())
}
