//! The `ibv_wr_*` posting API.

use crate::abi::*;
use crate::handle::{assert_same_device, check, field, supported};
use crate::{Ah, Op, Qp, Sge, library};
use std::io;
use std::marker::PhantomData;
use std::ptr::NonNull;

/// The `ibv_wr_*` side of a QP.
#[derive(Clone, Copy)]
pub struct QpEx<'a>(NonNull<ibv_qp_ex>, PhantomData<&'a Qp>);

// SAFETY: `ibv_wr_start` locks the queue.
unsafe impl Send for QpEx<'_> {}
// SAFETY: `ibv_wr_start` locks the queue.
unsafe impl Sync for QpEx<'_> {}

impl Qp {
    /// `ibv_qp_to_qp_ex`, for a QP that was created with `send_ops`.
    pub fn extended(&self) -> io::Result<QpEx<'_>> {
        // SAFETY: a live QP.
        let raw = unsafe { (library()?.ibv_qp_to_qp_ex)(self.raw()) };
        Ok(QpEx(supported(NonNull::new(raw))?, PhantomData))
    }
}

macro_rules! call {
    ($qp:expr, $operation:ident $(, $argument:expr)*) => {{
        let qp: *mut ibv_qp_ex = $qp;
        // SAFETY: a live QP, whose batch this thread holds. The arguments' types vouch for their memory.
        unsafe { (*qp).$operation.expect("the QP lacks this operation")(qp $(, $argument)*) }
    }};
}

impl<'a> QpEx<'a> {
    /// Wraps a C object.
    ///
    /// # Safety
    /// `raw` stays a valid extended QP for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(raw: *mut ibv_qp_ex) -> Self {
        // SAFETY: a valid QP is not null.
        Self(unsafe { NonNull::new_unchecked(raw) }, PhantomData)
    }

    /// The C object.
    #[inline(always)]
    pub fn raw(self) -> *mut ibv_qp_ex {
        self.0.as_ptr()
    }

    /// `ibv_wr_start`.
    #[inline(always)]
    pub fn start(self) -> Batch<'a> {
        call!(self.raw(), wr_start);
        Batch { qp: self.raw(), takes_setters: false, borrow: PhantomData }
    }
}

/// Requests being built. Dropping it calls `ibv_wr_abort`. Operations that the QP lacks panic.
pub struct Batch<'a> {
    qp: *mut ibv_qp_ex,
    /// A stock provider's setters write through pointers that only a request with data sets up.
    takes_setters: bool,
    borrow: PhantomData<&'a Qp>,
}

impl Batch<'_> {
    #[inline(always)]
    fn for_setter(&self) -> *mut ibv_qp_ex {
        assert!(self.takes_setters, "a setter needs a request that has data");
        self.qp
    }

    /// Panics unless an object of `context` belongs to the QP's device.
    #[inline(always)]
    unsafe fn assert_owns(&self, context: *mut ibv_context) {
        // SAFETY: the QP is alive, and the caller passes an open context.
        unsafe { assert_same_device((*self.qp).qp_base.context, context) };
    }

    /// Begins a request. Its address, if it needs one, and its data follow.
    #[inline(always)]
    pub fn request(&mut self, wr_id: u64, flags: u32, op: Op) -> &mut Self {
        // SAFETY: this thread holds the batch.
        unsafe { ((*self.qp).wr_id, (*self.qp).wr_flags) = (wr_id, flags) };
        self.takes_setters = !matches!(op, Op::Bind(_) | Op::LocalInvalidate(_));
        match op {
            Op::Send => call!(self.qp, wr_send),
            Op::SendImmediate(word) => call!(self.qp, wr_send_imm, word),
            Op::SendInvalidate(rkey) => call!(self.qp, wr_send_inv, rkey),
            Op::Write(target) => call!(self.qp, wr_rdma_write, target.rkey, target.address),
            Op::WriteImmediate(target, word) => {
                call!(self.qp, wr_rdma_write_imm, target.rkey, target.address, word)
            }
            Op::Read(target) => call!(self.qp, wr_rdma_read, target.rkey, target.address),
            Op::CompareSwap { target, compare, swap } => {
                call!(self.qp, wr_atomic_cmp_swp, target.rkey, target.address, compare, swap)
            }
            Op::FetchAdd(target, add) => {
                call!(self.qp, wr_atomic_fetch_add, target.rkey, target.address, add)
            }
            Op::LocalInvalidate(rkey) => call!(self.qp, wr_local_inv, rkey),
            Op::Bind(binding) => {
                for context in [field!(binding.window, context), field!(binding.region, context)] {
                    // SAFETY: handles keep their contexts open.
                    unsafe { self.assert_owns(context) };
                }
                call!(self.qp, wr_bind_mw, binding.window.raw(), binding.rkey, &binding.info())
            }
        }
        self
    }

    /// `ibv_wr_set_ud_addr`.
    #[inline(always)]
    pub fn to(&mut self, ah: &Ah, qpn: u32, qkey: u32) -> &mut Self {
        // SAFETY: a handle keeps its context open.
        unsafe { self.assert_owns(field!(ah, context)) };
        // SAFETY: that was the check.
        unsafe { self.to_unchecked(ah, qpn, qkey) }
    }

    /// `ibv_wr_set_ud_addr`, for a loop that is timed.
    ///
    /// # Safety
    /// The address handle belongs to the QP's device.
    #[inline(always)]
    pub unsafe fn to_unchecked(&mut self, ah: &Ah, qpn: u32, qkey: u32) -> &mut Self {
        call!(self.for_setter(), wr_set_ud_addr, ah.raw(), qpn, qkey);
        self
    }

    /// `ibv_wr_set_xrc_srqn`.
    #[inline(always)]
    pub fn to_srq(&mut self, number: u32) -> &mut Self {
        call!(self.for_setter(), wr_set_xrc_srqn, number);
        self
    }

    /// `ibv_wr_set_sge`.
    #[inline(always)]
    pub fn sge(&mut self, piece: Sge) -> &mut Self {
        call!(self.for_setter(), wr_set_sge, piece.0.lkey, piece.0.addr, piece.0.length);
        self
    }

    /// `ibv_wr_set_sge_list`.
    #[inline(always)]
    pub fn sge_list(&mut self, pieces: &[Sge]) -> &mut Self {
        call!(self.for_setter(), wr_set_sge_list, pieces.len(), pieces.as_ptr().cast());
        self
    }

    /// `ibv_wr_set_inline_data`, with the bytes that `piece` names.
    #[inline(always)]
    pub fn inline(&mut self, piece: Sge) -> &mut Self {
        call!(self.for_setter(), wr_set_inline_data, piece.0.addr as *mut _, piece.0.length as usize);
        self
    }

    /// `ibv_wr_set_inline_data_list`, with the bytes that `pieces` name.
    pub fn inline_list(&mut self, pieces: &[Sge]) -> &mut Self {
        let buffer =
            |piece: &Sge| ibv_data_buf { addr: piece.0.addr as *mut _, length: piece.0.length as usize };
        // SAFETY: an SGE names readable memory.
        unsafe { self.inline_buffers(&pieces.iter().map(buffer).collect::<Vec<_>>()) }
    }

    /// `ibv_wr_set_inline_data_list`.
    ///
    /// # Safety
    /// Each buffer is readable.
    #[inline(always)]
    pub unsafe fn inline_buffers(&mut self, buffers: &[ibv_data_buf]) -> &mut Self {
        call!(self.for_setter(), wr_set_inline_data_list, buffers.len(), buffers.as_ptr());
        self
    }

    /// `ibv_wr_complete`.
    #[inline(always)]
    pub fn complete(self) -> io::Result<()> {
        check(call!(std::mem::ManuallyDrop::new(self).qp, wr_complete))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        call!(self.qp, wr_abort);
    }
}
