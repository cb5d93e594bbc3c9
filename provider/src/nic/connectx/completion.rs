//! A CQ's doorbell record, and the parts of decoding that do not depend on a CQE's layout.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_kernel_abi::connectx::*;
use ferroce_verbs_abi::*;

use crate::Result;
use crate::ffi::WcTemplate;
use crate::hw::{DmaBuffer, DoorbellRecord, Segment, barrier};

/// The doorbell record of a CQ, for arming it.
pub struct CqRecord {
    consumer_index: DoorbellRecord,
    arm: DoorbellRecord,
    /// Tells the NIC which event an arming request follows. It is kept as the request has it.
    sequence: AtomicU32,
}

/// The poller's word of a [`CqRecord`].
pub struct ConsumerIndex(DoorbellRecord);

impl CqRecord {
    pub fn new(buffer: DmaBuffer, first_sequence: u32) -> Result<Self> {
        Ok(Self {
            consumer_index: buffer.record(RECORD_CONSUMER)?,
            arm: buffer.record(RECORD_ARM)?,
            sequence: AtomicU32::new(sequence_bits(first_sequence)),
        })
    }

    /// The address to give the kernel.
    pub fn address(&self) -> u64 {
        self.consumer_index.address()
    }

    pub fn consumer_index(&self) -> ConsumerIndex {
        ConsumerIndex(self.consumer_index.clone())
    }

    /// Records an arming request, and returns it for the doorbell, as it lies in memory.
    #[inline(always)]
    pub fn request_event(&self, command: u32) -> u32 {
        // The record has the consumer index, so arming needs no lock.
        let request = self.consumer_index.load() | self.sequence.load(Relaxed) | command.to_be();
        self.arm.store(request);
        request
    }

    pub fn count_event(&self) {
        let next = |sequence: u32| Some(sequence_bits((u32::from_be(sequence) >> ARM_SEQUENCE_SHIFT) + 1));
        let _ = self.sequence.fetch_update(Relaxed, Relaxed, next);
    }
}

fn sequence_bits(sequence: u32) -> u32 {
    ((sequence & 3) << ARM_SEQUENCE_SHIFT).to_be()
}

impl ConsumerIndex {
    #[inline(always)]
    pub fn publish(&self, consumer_index: u32) {
        // The entries must have been read before the NIC may write them again.
        barrier::from_device();
        self.0.store((consumer_index & LOW_24_BITS).to_be());
    }
}

/// Turns any bits in the low byte of `wc_flags` into `IBV_WC_GRH`. `tail` is an `ibv_wc` from `src_qp` on.
#[inline(always)]
pub fn with_grh_flag(tail: Segment) -> Segment {
    const { assert!(IBV_WC_GRH == 1) };
    tail.min_bytes(Segment::of([u32::MAX, IBV_WC_GRH, u32::MAX, u32::MAX]))
}

/// The status for a syndrome.
#[inline(always)]
pub fn status(syndrome: u8) -> ibv_wc_status {
    match syndrome {
        syndrome::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
        syndrome::LOCAL_QP_OPERATION => IBV_WC_LOC_QP_OP_ERR,
        syndrome::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
        syndrome::FLUSHED => IBV_WC_WR_FLUSH_ERR,
        syndrome::WINDOW_BIND => IBV_WC_MW_BIND_ERR,
        syndrome::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
        syndrome::LOCAL_ACCESS => IBV_WC_LOC_ACCESS_ERR,
        syndrome::REMOTE_INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
        syndrome::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
        syndrome::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
        syndrome::RETRIES_EXCEEDED => IBV_WC_RETRY_EXC_ERR,
        syndrome::RNR_RETRIES_EXCEEDED => IBV_WC_RNR_RETRY_EXC_ERR,
        syndrome::REMOTE_ABORTED => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

/// By the low bits of the opcode in a CQE.
pub const SENT: [WcTemplate; 32] = {
    let mut table = [WcTemplate::sent(IBV_WC_SEND, 0); 32];
    table[opcode::SEND_IMMEDIATE as usize] = WcTemplate::sent(IBV_WC_SEND, IBV_WC_WITH_IMM);
    table[opcode::WRITE as usize] = WcTemplate::sent(IBV_WC_RDMA_WRITE, 0);
    table[opcode::WRITE_IMMEDIATE as usize] = WcTemplate::sent(IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM);
    table[opcode::READ as usize] = WcTemplate::received(IBV_WC_RDMA_READ, 0);
    table[opcode::COMPARE_SWAP as usize] = WcTemplate::sent(IBV_WC_COMP_SWAP, 0).of_length(8);
    table[opcode::FETCH_ADD as usize] = WcTemplate::sent(IBV_WC_FETCH_ADD, 0).of_length(8);
    table[opcode::BIND as usize] = WcTemplate::sent(IBV_WC_BIND_MW, 0);
    table[opcode::LOCAL_INVALIDATE as usize] = WcTemplate::sent(IBV_WC_LOCAL_INV, 0);
    table
};
