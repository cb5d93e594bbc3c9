//! The emulator's null NIC, which checks and completes requests when asked, and moves no data.

use anyhow::{Context as _, Result, ensure};
use ferroce_emulator::probe::Layout;
use ferroce_verbs::abi::{IBV_SEND_INLINE, IBV_SEND_SIGNALED};
use ferroce_verbs::{Cq, Mr, Op, Qp, SendWr};
use std::ffi::CStr;

/// The functions that the preloaded emulator exports. They print the cause of a failure themselves.
pub struct NullNic {
    send: extern "C" fn(u32) -> i64,
    receive: extern "C" fn(u32, u32) -> i64,
    layout: extern "C" fn(u32, &mut Layout) -> bool,
    pinned_bytes: extern "C" fn() -> u64,
    heap_bytes: extern "C" fn() -> i64,
    mark_calls: extern "C" fn(bool),
}

impl NullNic {
    #[allow(clippy::missing_transmute_annotations)]
    pub(super) fn find() -> Result<Self> {
        let find = |name: &CStr| ferroce_verbs::symbol(name).context("the emulator is not loaded");
        // SAFETY: these are the functions' types in the emulator.
        unsafe {
            Ok(Self {
                send: std::mem::transmute(find(c"ferroce_emulator_complete_sends")?),
                receive: std::mem::transmute(find(c"ferroce_emulator_complete_receives")?),
                layout: std::mem::transmute(find(c"ferroce_emulator_layout")?),
                pinned_bytes: std::mem::transmute(find(c"ferroce_emulator_pinned_bytes")?),
                heap_bytes: std::mem::transmute(find(c"ferroce_emulator_heap_bytes")?),
                mark_calls: std::mem::transmute(find(c"ferroce_emulator_mark_calls")?),
            })
        }
    }

    /// Completes all that was posted to a send queue, and counts it.
    pub fn send(&self, qp: &Qp) -> Result<usize> {
        (self.send)(qp.number()).try_into().ok().context("the NIC refused a send request")
    }

    /// Completes a send queue's first request, which must be a wrong one, with an error.
    pub fn fail_send(&self, qp: &Qp) -> Result<()> {
        ensure!((self.send)(qp.number()) < 0, "the NIC accepted a request that it should have failed");
        Ok(())
    }

    /// Completes all of a QP's receives with messages of `length` bytes, and counts them.
    pub fn receive(&self, qp: &Qp, length: usize) -> Result<usize> {
        (self.receive)(qp.number(), length as u32)
            .try_into()
            .ok()
            .context("the NIC refused a receive request")
    }

    /// Makes one request, and gives the address of the register that its doorbell went to.
    pub fn register_of(&self, qp: &Qp, cq: &Cq, mr: &Mr) -> Result<u64> {
        const PAGE_BYTES: u64 = 4096;
        const REGISTER_BYTES: u64 = 512;
        qp.post_send(
            &mut SendWr::new(0, Op::Send, &[mr.sge(0, 8)]).flags(IBV_SEND_SIGNALED | IBV_SEND_INLINE),
        )?;
        let layout = self.layout(qp)?;
        let page = if layout.push_page == 0 { layout.send.doorbell } else { layout.push_page };
        // SAFETY: the QP keeps the page. The NIC has cleared the doorbells that came before.
        let rung =
            (page..page + PAGE_BYTES).find(|&byte| unsafe { (byte as *const u8).read_volatile() } != 0);
        self.send(qp)?;
        cq.wait(1)?;
        Ok(rung.context("the provider rang no doorbell")? / REGISTER_BYTES * REGISTER_BYTES)
    }

    /// Where a QP's rings and registers are.
    pub fn layout(&self, qp: &Qp) -> Result<Layout> {
        let mut layout = Layout::default();
        ensure!((self.layout)(qp.number(), &mut layout), "the NIC does not know the QP");
        Ok(layout)
    }

    /// What Linux would have pinned for this process's queues.
    pub fn pinned_bytes(&self) -> u64 {
        (self.pinned_bytes)()
    }

    /// What the emulator itself has taken of this process's heap since the first call.
    pub fn heap_bytes(&self) -> i64 {
        (self.heap_bytes)()
    }

    /// Makes the emulator bracket its own work with marker system calls.
    pub fn mark_calls(&self, on: bool) {
        (self.mark_calls)(on)
    }
}
