//! Work requests for `ibv_post_send` and `ibv_post_recv`.

use crate::abi::*;
use crate::{Ah, Mr, Mw, Remote, Sge};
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

/// A send request, and the head of a list once [`link`]ed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SendWr<'a>(pub(crate) ibv_send_wr, PhantomData<&'a Sge>);

/// A receive request, and the head of a list once [`link`]ed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RecvWr<'a>(pub(crate) ibv_recv_wr, PhantomData<&'a Sge>);

// SAFETY: a request only borrows things that threads may share.
unsafe impl Send for SendWr<'_> {}
// SAFETY: as above.
unsafe impl Send for RecvWr<'_> {}

impl<'a> SendWr<'a> {
    /// A signaled request.
    pub fn new(wr_id: u64, op: Op<'a>, pieces: &'a [Sge]) -> Self {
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
        Self(wr, PhantomData)
    }

    /// Replaces the `IBV_SEND_*` flags.
    pub fn flags(mut self, flags: u32) -> Self {
        self.0.send_flags = flags;
        self
    }

    /// Addresses a datagram.
    pub fn to(mut self, ah: &'a Ah, qpn: u32, qkey: u32) -> Self {
        (self.0.wr.ud.ah, self.0.wr.ud.remote_qpn, self.0.wr.ud.remote_qkey) = (ah.raw(), qpn, qkey);
        self
    }

    /// Names the target of an XRC request.
    pub fn to_srq(mut self, number: u32) -> Self {
        self.0.qp_type.xrc.remote_srqn = number;
        self
    }
}

impl<'a> RecvWr<'a> {
    /// A request to receive into `pieces`.
    pub fn new(wr_id: u64, pieces: &'a [Sge]) -> Self {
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

macro_rules! request {
    ($name:ident, $raw:ty) => {
        impl Request for $name<'_> {
            type Raw = $raw;

            unsafe fn raw_mut(&mut self) -> &mut $raw {
                &mut self.0
            }

            unsafe fn set_next(&mut self, next: *mut Self) {
                self.0.next = next.cast();
            }
        }
    };
}
request!(SendWr, ibv_send_wr);
request!(RecvWr, ibv_recv_wr);

/// Chains requests into one list and gives its head, to be posted. Panics if there are none.
/// The links are addresses: once the requests have moved, link them again.
pub fn link<W: Request>(requests: &mut [W]) -> &mut W {
    let (first, count) = (requests.as_mut_ptr(), requests.len());
    assert!(count > 0, "a list needs a request");
    for index in 0..count {
        // SAFETY: both are inside the slice, which the result keeps borrowed.
        unsafe {
            let next = if index + 1 < count { first.add(index + 1) } else { null_mut() };
            (*first.add(index)).set_next(next);
        }
    }
    // SAFETY: the slice is not empty.
    unsafe { &mut *first }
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
