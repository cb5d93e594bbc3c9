//! What `mlx4_ib` and `mlx5_ib` do alike.

use ferroce_kernel_abi::connectx::SEGMENT_BYTES;
use ferroce_kernel_abi::uverbs::ib_uverbs_query_qp_resp;

use crate::device::model::connectx::unpolled;
use crate::fabric::{Cq, Cqe, Qp, Ring, Srq, Transport};
use crate::linux::uverbs::Call;
use crate::{Errno, Result, require};

/// Ends a CQ's ring with `marker`, and goes on in the new `ring`.
pub fn resize(call: &mut Call, number: u32, ring: Ring, marker: Cqe) -> Result<()> {
    let (old, memory) = (call.machine.fabric.cqs[number], call.machine.user_memory()?);
    let unpolled = unpolled(&old, &memory)?;
    require(unpolled < ring.entries.min(old.ring.entries) && !old.overrun, Errno::INVAL)?;
    // SAFETY: it is the next free entry of a ring that the program gave to the device.
    unsafe { marker.write(&memory, old.ring.entry(old.produced), old.ring.stride as usize) }?;
    let consumed = old.produced.wrapping_sub(unpolled).wrapping_add(1);
    call.machine.fabric.cqs[number] = Cq { ring, produced: old.produced.wrapping_add(1), consumed, ..old };
    Ok(())
}

/// The drivers derive the shape of an SRQ's ring from its sizes. One slot always stays free.
pub fn lay_out_srq(srq: &mut Srq, address: u64) {
    let stride = ((srq.max_sge + 1) * SEGMENT_BYTES as u32).next_power_of_two().max(32);
    srq.queue.ring = Ring { address, entries: (srq.max_wr + 1).next_power_of_two(), stride };
    srq.max_wr = srq.queue.ring.entries - 1;
}

/// The NIC keeps read depths as powers of two, and the drivers know no send limits.
pub fn query_qp(qp: &Qp, response: &mut ib_uverbs_query_qp_resp) {
    response.max_recv_wr = qp.receive.ring.entries;
    response.max_recv_sge = qp.receive.ring.stride / SEGMENT_BYTES as u32;
    (response.max_send_wr, response.max_send_sge, response.max_inline_data) = (0, 0, 0);
    response.max_rd_atomic = response.max_rd_atomic.next_power_of_two();
    response.max_dest_rd_atomic = response.max_dest_rd_atomic.next_power_of_two();
    if qp.transport == Transport::Ud {
        response.path_mtu = 5;
    }
}
