//! A CQ, whose entries the kernel writes as finished completions.

use std::convert::Infallible;

use ferroce_kernel_abi::uverbs::ib_uverbs_wc;
use ferroce_verbs_abi::*;

use super::Rxe;
use super::fifo::Fifo;
use crate::Result;
use crate::nic::{CompletionQueue, Notifier, Polled};
use crate::uverbs::Kernel;

impl CompletionQueue<Rxe> for Fifo {
    type Cqe<'a> = Infallible;

    #[inline(always)]
    fn get(&self, index: u32) -> Option<Polled<Infallible>> {
        let cqe: ib_uverbs_wc =
            (self.lead(index) != 0).then(|| self.ring.entry::<64>(self.offset(index, 0)).get(0))?;
        let mut wc = convert!(cqe => ibv_wc {
            wr_id, status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits;
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: cqe.ex },
        });
        // Soft-RoCE sets the kernel's own bit for an invalidated key, which in verbs.h is about checksums.
        if cqe.wc_flags & IBV_WC_IP_CSUM_OK != 0 {
            wc.wc_flags ^= IBV_WC_IP_CSUM_OK | IBV_WC_WITH_INV;
        }
        Some(Polled::Completion(wc))
    }

    #[inline(always)]
    fn release(&self, consumer_index: u32) {
        self.publish(consumer_index);
    }

    /// These completions refer to no QP's memory, so as with the stock provider they stay for the program.
    fn remove(&self, _: u32, _: &mut dyn FnMut(u32) -> bool) -> u32 {
        0
    }
}

pub struct Cq {
    pub kernel: &'static Kernel,
    pub handle: u32,
}

impl Notifier for Cq {
    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.kernel.req_notify_cq(self.handle, solicited_only)
    }
}
