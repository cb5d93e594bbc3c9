//! Work requests for `ibv_post_send` and `ibv_post_recv`.

use crate::abi::*;
use crate::handle::{assert_same_device, field};
use crate::{Ah, Mr, Mw, Qp, Remote, Sge};
use std::io;
use std::marker::PhantomData;
use std::ptr::null_mut;

/// What a send request does. Immediate data is given as it goes on the wire.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Op<'a> {
    Send,
    SendImmediate(u32),
    SendInvalidate(u32),
    Write(Remote),
    WriteImmediate(Remote, u32),
    Read(Remote),
    CompareSwap { target: Remote, compare: u64, swap: u64 },
    FetchAdd(Remote, u64),
    LocalInvalidate(u32),
    Bind(&'a Binding),
}

/// Where a memory window is to lie.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Binding {
    pub window: Mw,
    pub rkey: u32,
    pub region: Mr,
    pub offset: usize,
    pub length: u64,
    pub access: u32,
}

impl Binding {
    /// The C form.
    #[inline]
    pub fn info(&self) -> ibv_mw_bind_info {
        let addr = self.region.remote(self.offset).address;
        ibv_mw_bind_info { mr: self.region.raw(), addr, length: self.length, mw_access_flags: self.access }
    }

    pub(crate) fn assert_fits(&self, qp: &Qp) {
        for context in [field!(self.window, context), field!(self.region, context)] {
            // SAFETY: handles keep their contexts open.
            unsafe { assert_same_device(field!(qp, context), context) };
        }
    }
}

impl Op<'_> {
    /// Its `IBV_WR_*` value.
    pub fn opcode(&self) -> ibv_wr_opcode {
        match self {
            Op::Send => IBV_WR_SEND,
            Op::SendImmediate(_) => IBV_WR_SEND_WITH_IMM,
            Op::SendInvalidate(_) => IBV_WR_SEND_WITH_INV,
            Op::Write(_) => IBV_WR_RDMA_WRITE,
            Op::WriteImmediate(..) => IBV_WR_RDMA_WRITE_WITH_IMM,
            Op::Read(_) => IBV_WR_RDMA_READ,
            Op::CompareSwap { .. } => IBV_WR_ATOMIC_CMP_AND_SWP,
            Op::FetchAdd(..) => IBV_WR_ATOMIC_FETCH_AND_ADD,
            Op::LocalInvalidate(_) => IBV_WR_LOCAL_INV,
            Op::Bind(_) => IBV_WR_BIND_MW,
        }
    }
}

/// What a provider will find where it looks for a pointer in a send request.
#[derive(Clone, Copy, PartialEq)]
enum Pointers {
    /// The union `wr` holds no address handle.
    NoAh,
    /// It holds one.
    Ah,
    /// The caller of [`Request::raw_mut`] answers for the request.
    Unchecked,
}

/// A send request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SendWr<'a>(ibv_send_wr, Pointers, PhantomData<&'a Sge<'a>>);

/// A receive request.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RecvWr<'a>(ibv_recv_wr, PhantomData<&'a Sge<'a>>);

// SAFETY: a request only borrows things that threads may share.
unsafe impl Send for SendWr<'_> {}
// SAFETY: a request only borrows things that threads may share.
unsafe impl Send for RecvWr<'_> {}

impl<'a> SendWr<'a> {
    /// A signaled request.
    pub fn new(wr_id: u64, op: Op<'a>, pieces: &'a [Sge<'a>]) -> Self {
        let mut wr = ibv_send_wr {
            wr_id,
            sg_list: pieces.as_ptr().cast_mut().cast(),
            num_sge: pieces.len() as i32,
            opcode: op.opcode(),
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        if let Op::SendImmediate(word)
        | Op::SendInvalidate(word)
        | Op::WriteImmediate(_, word)
        | Op::LocalInvalidate(word) = op
        {
            wr.__bindgen_anon_1.imm_data = word;
        }
        match op {
            Op::Write(target) | Op::WriteImmediate(target, _) | Op::Read(target) => {
                (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (target.address, target.rkey);
            }
            Op::CompareSwap { target, compare: operand, .. } | Op::FetchAdd(target, operand) => {
                (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = (target.address, target.rkey);
                wr.wr.atomic.compare_add = operand;
                wr.wr.atomic.swap = if let Op::CompareSwap { swap, .. } = op { swap } else { 0 };
            }
            Op::Bind(binding) => {
                wr.__bindgen_anon_2.bind_mw.mw = binding.window.raw();
                wr.__bindgen_anon_2.bind_mw.rkey = binding.rkey;
                wr.__bindgen_anon_2.bind_mw.bind_info = binding.info();
            }
            _ => {}
        }
        Self(wr, Pointers::NoAh, PhantomData)
    }

    /// Replaces the `IBV_SEND_*` flags.
    pub fn flags(mut self, flags: u32) -> Self {
        self.0.send_flags = flags;
        self
    }

    /// Addresses a datagram.
    pub fn to(mut self, ah: &'a Ah, qpn: u32, qkey: u32) -> Self {
        (self.0.wr.ud.ah, self.0.wr.ud.remote_qpn, self.0.wr.ud.remote_qkey) = (ah.raw(), qpn, qkey);
        self.1 = Pointers::Ah;
        self
    }

    /// Names the target of an XRC request.
    pub fn to_srq(mut self, number: u32) -> Self {
        self.0.qp_type.xrc.remote_srqn = number;
        self
    }

    /// Panics if the provider of `qp` would follow a pointer that is not to one of its own objects.
    #[inline]
    pub(crate) fn assert_fits(&self, qp: &Qp) {
        if self.1 == Pointers::Unchecked {
            return;
        }
        let context = field!(qp, context);
        if qp.kind() == IBV_QPT_UD {
            assert!(self.1 == Pointers::Ah, "a datagram needs an address handle");
            // SAFETY: the request borrows the handle that `to` stored.
            unsafe { assert_same_device(context, (*self.0.wr.ud.ah).context) };
        }
        if self.0.opcode == IBV_WR_BIND_MW {
            // SAFETY: the request borrows the binding that `new` stored.
            unsafe {
                let bind = self.0.__bindgen_anon_2.bind_mw;
                assert_same_device(context, (*bind.mw).context);
                assert_same_device(context, (*bind.bind_info.mr).context);
            }
        }
    }
}

impl<'a> RecvWr<'a> {
    /// A request to receive into `pieces`.
    pub fn new(wr_id: u64, pieces: &'a [Sge<'a>]) -> Self {
        let (sg_list, num_sge) = (pieces.as_ptr().cast_mut().cast(), pieces.len() as i32);
        Self(ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge }, PhantomData)
    }
}

/// A request of either kind.
pub trait Request: Sized {
    /// The C structure.
    type Raw;

    /// That structure, for making invalid requests.
    ///
    /// # Safety
    /// Its pointers and counts must stay valid wherever a provider would follow them.
    unsafe fn raw_mut(&mut self) -> &mut Self::Raw;

    /// Sets the next request.
    ///
    /// # Safety
    /// `next` is null, or stays valid for as long as this request may be posted.
    unsafe fn set_next(&mut self, next: *mut Self);
}

impl Request for SendWr<'_> {
    type Raw = ibv_send_wr;

    unsafe fn raw_mut(&mut self) -> &mut ibv_send_wr {
        self.1 = Pointers::Unchecked;
        &mut self.0
    }

    unsafe fn set_next(&mut self, next: *mut Self) {
        self.0.next = next.cast();
    }
}

impl Request for RecvWr<'_> {
    type Raw = ibv_recv_wr;

    unsafe fn raw_mut(&mut self) -> &mut ibv_recv_wr {
        &mut self.0
    }

    unsafe fn set_next(&mut self, next: *mut Self) {
        self.0.next = next.cast();
    }
}

/// Requests that are chained in place. Only a list can be posted, so a link that a copy has kept is never followed.
pub struct List<'a, W> {
    head: *mut W,
    count: usize,
    borrow: PhantomData<&'a mut [W]>,
}

impl<W> List<'_, W> {
    /// The first request, which starts with its C structure.
    #[inline(always)]
    pub fn head(&self) -> *mut W {
        self.head
    }

    #[inline(always)]
    pub(crate) fn requests(&self) -> &[W] {
        // SAFETY: the list borrows this slice.
        unsafe { std::slice::from_raw_parts(self.head, self.count) }
    }
}

impl<'a, W: Request> From<&'a mut W> for List<'a, W> {
    #[inline(always)]
    fn from(request: &'a mut W) -> Self {
        link(std::slice::from_mut(request))
    }
}

/// Chains requests into one list. Panics if there are none.
#[inline]
pub fn link<W: Request>(requests: &mut [W]) -> List<'_, W> {
    let (head, count) = (requests.as_mut_ptr(), requests.len());
    assert!(count > 0, "a list needs a request");
    for index in 0..count {
        // SAFETY: both are inside the slice, which the result keeps borrowed.
        unsafe {
            let next = if index + 1 < count { head.add(index + 1) } else { null_mut() };
            (*head.add(index)).set_next(next);
        }
    }
    List { head, count, borrow: PhantomData }
}

/// A refused post.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PostError {
    /// What the call returned.
    pub code: i32,
    /// Where `bad_wr` points in the list, if the provider set it.
    pub index: Option<usize>,
}

impl PostError {
    #[inline(always)]
    pub(crate) fn check<W>(code: i32, first: *mut W, bad: *mut W) -> Result<(), Self> {
        let index = || (bad as usize).checked_sub(first as usize).map(|bytes| bytes / size_of::<W>());
        if code == 0 { Ok(()) } else { Err(Self { code, index: index() }) }
    }
}

impl std::fmt::Display for PostError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "request {} was refused: {}", self.index.unwrap_or(0), io::Error::from(*self))
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for io::Error {
    fn from(error: PostError) -> Self {
        io::Error::from_raw_os_error(error.code.abs())
    }
}
