//! The one place where a caller's work request becomes a safe view. Each view is made from a pointer by one `unsafe`
//! function, which states what `verbs.h` asks of the caller.

use std::hint::{cold_path, select_unpredictable};
use std::marker::PhantomData;
use std::{ptr, slice};

use ferroce_verbs_abi::*;

use super::Public;
use crate::hw::{Segment, map_inlined};
use crate::{Refusal, Result};

/// What a request says besides its operation, which depends on the QP's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// RC and UC: nothing.
    Connected,
    /// UD: an address handle, a QP number and a Q_Key.
    Datagram,
    /// XRC: the number of the target SRQ.
    Xrc,
}

/// How to load 16 bytes of a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// With one instruction. That stalls if the program has only just stored one of the fields.
    Whole,
    /// With an instruction for each field.
    ByField,
}

/// An `ibv_sge` in a vector register.
#[derive(Clone, Copy)]
pub struct Sge {
    bytes: Segment,
    length: u32,
}

impl Sge {
    /// Puts the fields together.
    #[inline(always)]
    pub fn new(address: u64, length: u32, lkey: u32) -> Self {
        Self { bytes: Segment::new(address, 0).with_word(2, length).with_word(3, lkey), length }
    }

    #[inline(always)]
    pub(crate) fn load(sge: &ibv_sge, load: Load) -> Self {
        match load {
            Load::ByField => Self::new(sge.addr, sge.length, sge.lkey),
            // SAFETY: an SGE is sixteen bytes of integers.
            Load::Whole => Self { bytes: unsafe { load_segment(sge) }, length: sge.length },
        }
    }

    #[inline(always)]
    pub(crate) fn load_all(sges: &[ibv_sge], load: Load) -> impl ExactSizeIterator<Item = Self> + Clone {
        map_inlined(
            sges,
            #[inline(always)]
            move |sge| Self::load(sge, load),
        )
    }

    #[inline(always)]
    pub(crate) fn length(self) -> u32 {
        self.length
    }

    /// Whether it is neither empty nor 2 GiB or longer. Every NIC takes such a length as it is.
    #[inline(always)]
    pub(crate) fn is_ordinary(self) -> bool {
        self.length as i32 > 0
    }

    #[inline(always)]
    pub(crate) fn with_length(self, length: u32) -> Self {
        Self { bytes: self.bytes.with_word(2, length), length }
    }

    /// Its bytes, in the order of `ibv_sge`.
    #[inline(always)]
    pub(crate) fn bytes(self) -> Segment {
        self.bytes
    }
}

/// # Safety
/// `from` must start sixteen readable bytes of the C caller's. Any that it has not set have some fixed value here,
/// because the compiler cannot see beyond the library's entry points.
#[inline(always)]
unsafe fn load_segment<T>(from: &T) -> Segment {
    // SAFETY: the caller's promise.
    unsafe { ptr::from_ref(from).cast::<Segment>().read_unaligned() }
}

/// The SGEs of a request, if they are within `limit`. A negative count is not.
///
/// # Safety
/// `list` must be null or point at `count` SGEs.
#[inline(always)]
pub unsafe fn sge_list<'a>(list: *const ibv_sge, count: usize, limit: u32) -> Result<&'a [ibv_sge], Refusal> {
    if count <= limit as usize && !list.is_null() {
        // SAFETY: the caller's promise.
        return Ok(unsafe { slice::from_raw_parts(list, count) });
    }
    cold_path();
    match count {
        0 => Ok(&[]),
        _ if count > limit as usize => Err(Refusal::TooManySges),
        _ => Err(Refusal::NullPointer),
    }
}

/// The start of every address handle.
#[repr(C)]
pub struct AddressHandle<A> {
    pub(crate) public: Public<ibv_ah>,
    /// As the NIC's WQEs need it.
    pub(crate) address: A,
}

/// Where a request of a QP that is not connected goes.
#[allow(missing_docs)]
pub enum Destination<'a, A> {
    Datagram { address: &'a A, qpn: u32, qkey: u32 },
    XrcSrq(u32),
}

impl<'a, A> Destination<'a, A> {
    /// The destination of a datagram.
    #[inline(always)]
    pub fn datagram(handle: Option<&'a AddressHandle<A>>, qpn: u32, qkey: u32) -> Result<Self, Refusal> {
        Ok(Self::Datagram { address: &handle.ok_or(Refusal::NullPointer)?.address, qpn, qkey })
    }
}

/// The operands of `IBV_WR_BIND_MW`.
#[derive(Clone, Copy, Default)]
pub struct Bind {
    pub window_type: ibv_mw_type,
    pub old_rkey: u32,
    pub new_rkey: u32,
    pub region_lkey: u32,
    pub address: u64,
    /// Zero unbinds a window of type 1.
    pub length: u64,
    pub access: u32,
}

/// A send request for a NIC whose address handles hold an `A`. Each accessor says which opcodes it has a meaning for.
pub struct SendWr<'a, A> {
    wr: &'a ibv_send_wr,
    transport: Transport,
    address: PhantomData<&'a A>,
}

impl<A> Clone for SendWr<'_, A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A> Copy for SendWr<'_, A> {}

impl<'a, A> SendWr<'a, A> {
    /// # Safety
    /// `wr` must start a list that is valid for a QP of this `transport`. In each request, `sg_list` and the handles that
    /// the opcode and the transport give a meaning are null, or live and of this NIC, and inline data is readable.
    #[inline(always)]
    pub unsafe fn new(wr: &'a ibv_send_wr, transport: Transport) -> Self {
        Self { wr, transport, address: PhantomData }
    }

    /// Makes the transport a constant, in a function that only connected QPs reach.
    #[inline(always)]
    pub(crate) fn as_connected(self) -> Self {
        Self { transport: Transport::Connected, ..self }
    }

    /// Makes the transport a constant, in a function that only UD QPs reach.
    #[inline(always)]
    pub(crate) fn as_datagram(self) -> Self {
        assert!(self.transport == Transport::Datagram);
        Self { transport: Transport::Datagram, ..self }
    }

    #[inline(always)]
    pub(crate) fn transport(self) -> Transport {
        self.transport
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Option<Self> {
        // SAFETY: `new` was promised a valid list.
        unsafe { self.wr.next.as_ref() }.map(|wr| Self { wr, ..self })
    }

    /// What `bad_wr` is set to.
    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut ibv_send_wr {
        ptr::from_ref(self.wr).cast_mut()
    }

    #[inline(always)]
    pub(crate) fn wr_id(self) -> u64 {
        self.wr.wr_id
    }

    #[inline(always)]
    pub(crate) fn opcode(self) -> ibv_wr_opcode {
        self.wr.opcode
    }

    /// `IBV_SEND_*` bits.
    #[inline(always)]
    pub(crate) fn flags(self) -> u32 {
        self.wr.send_flags
    }

    #[inline(always)]
    pub(crate) fn is_inline(self) -> bool {
        self.wr.send_flags & IBV_SEND_INLINE != 0
    }

    #[inline(always)]
    pub(crate) fn num_sge(self) -> i32 {
        self.wr.num_sge
    }

    /// Its SGEs, if they are within `limit`.
    #[inline(always)]
    pub(crate) fn sges(self, limit: u32) -> Result<&'a [ibv_sge], Refusal> {
        // SAFETY: `new` was promised a valid list.
        unsafe { sge_list(self.wr.sg_list, self.wr.num_sge as usize, limit) }
    }

    /// Its SGE, if it has just one.
    #[inline(always)]
    pub(crate) fn only_sge(self) -> Option<&'a ibv_sge> {
        // SAFETY: `new` was promised a valid list.
        if self.wr.num_sge == 1 { unsafe { self.wr.sg_list.as_ref() } } else { None }
    }

    /// Its inline data, if that is one piece of 1 to `limit` bytes.
    #[inline(always)]
    pub(crate) fn only_inline_piece(self, limit: u32) -> Option<&'a [u8]> {
        let sge = self.only_sge().filter(|sge| self.is_inline() && sge.length.wrapping_sub(1) < limit)?;
        // SAFETY: `new` was promised that inline data is readable.
        Some(unsafe { slice::from_raw_parts(sge.addr as *const u8, sge.length as usize) })
    }

    /// The pieces of its inline data. An empty one may be at null.
    #[inline(always)]
    pub(crate) fn inline_pieces(self) -> impl Iterator<Item = &'a [u8]> {
        let sges = match self.sges(i32::MAX as u32) {
            Ok(sges) if self.is_inline() => sges,
            _ => &[],
        };
        map_inlined(
            sges,
            #[inline(always)]
            |sge| match sge.length {
                0 => &[][..],
                // SAFETY: `new` was promised that inline data is readable.
                length => unsafe { slice::from_raw_parts(sge.addr as *const u8, length as usize) },
            },
        )
    }

    /// Immediate data, which is big-endian, or the key to invalidate, which is not.
    #[inline(always)]
    pub(crate) fn immediate(self) -> u32 {
        // SAFETY: both members are 32-bit integers.
        unsafe { self.wr.__bindgen_anon_1.imm_data }
    }

    /// For reads and writes: the remote address and its key.
    #[inline(always)]
    pub(crate) fn rdma(self) -> (u64, u32) {
        // SAFETY: the member is all integers.
        unsafe { (self.wr.wr.rdma.remote_addr, self.wr.wr.rdma.rkey) }
    }

    /// [`Self::rdma`] as the first twelve bytes of a segment.
    #[inline(always)]
    pub(crate) fn load_rdma(self, load: Load) -> Segment {
        match load {
            Load::ByField => Segment::new(self.rdma().0, 0).with_word(2, self.rdma().1),
            // SAFETY: the union is longer than a segment.
            Load::Whole => unsafe { load_segment(&self.wr.wr) },
        }
    }

    /// For atomics. `IBV_WR_ATOMIC_WRITE` and `IBV_WR_FLUSH` use [`Self::rdma`] and the fields behind it:
    /// `swap` is the value to write or the length to flush, and `rkey` has a flush's type and, above it, level.
    #[inline(always)]
    pub(crate) fn atomic(self) -> ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
        // SAFETY: the member is all integers.
        unsafe { self.wr.wr.atomic }
    }

    /// For atomics: what to swap in or to add, and what to compare with.
    #[inline(always)]
    pub(crate) fn atomic_operands(self) -> (u64, u64) {
        let (atomic, swaps) = (self.atomic(), self.opcode() == IBV_WR_ATOMIC_CMP_AND_SWP);
        (
            select_unpredictable(swaps, atomic.swap, atomic.compare_add),
            select_unpredictable(swaps, atomic.compare_add, 0),
        )
    }

    /// Where it goes, unless the QP is connected.
    #[inline(always)]
    pub(crate) fn destination(self) -> Result<Option<Destination<'a, A>>, Refusal> {
        // SAFETY: the members are integers and a pointer, which `new` was promised is null or one of our handles.
        unsafe {
            match self.transport {
                Transport::Connected => Ok(None),
                Transport::Xrc => Ok(Some(Destination::XrcSrq(self.wr.qp_type.xrc.remote_srqn))),
                Transport::Datagram => {
                    let ud = self.wr.wr.ud;
                    Destination::datagram(
                        ud.ah.cast::<AddressHandle<A>>().as_ref(),
                        ud.remote_qpn,
                        ud.remote_qkey,
                    )
                    .map(Some)
                }
            }
        }
    }

    /// For `IBV_WR_BIND_MW`.
    #[inline(always)]
    pub(crate) fn bind(self) -> Result<Bind, Refusal> {
        if self.opcode() != IBV_WR_BIND_MW {
            return Err(Refusal::Opcode);
        }
        // SAFETY: `new` was promised that a bind's window and region are null or live.
        let (bind, window, region) = unsafe {
            let bind = self.wr.__bindgen_anon_2.bind_mw;
            (bind, bind.mw.as_ref(), bind.bind_info.mr.as_ref())
        };
        let (window, range) = (window.ok_or(Refusal::NullPointer)?, bind.bind_info);
        let region_lkey = match region {
            Some(region) => region.lkey,
            None if range.length == 0 => 0,
            None => return Err(Refusal::NullPointer),
        };
        Ok(Bind {
            window_type: window.type_,
            old_rkey: window.rkey,
            new_rkey: bind.rkey,
            region_lkey,
            address: range.addr,
            length: range.length,
            access: range.mw_access_flags,
        })
    }
}

/// A receive request.
#[derive(Clone, Copy)]
pub struct RecvWr<'a>(&'a ibv_recv_wr);

impl<'a> RecvWr<'a> {
    /// # Safety
    /// `wr` must start a valid list, in which each `sg_list` is null or has `num_sge` SGEs.
    #[inline(always)]
    pub unsafe fn new(wr: &'a ibv_recv_wr) -> Self {
        Self(wr)
    }

    #[inline(always)]
    pub(crate) fn next(self) -> Option<Self> {
        // SAFETY: `new` was promised a valid list.
        unsafe { self.0.next.as_ref() }.map(Self)
    }

    /// What `bad_wr` is set to.
    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut ibv_recv_wr {
        ptr::from_ref(self.0).cast_mut()
    }

    #[inline(always)]
    pub(crate) fn wr_id(self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    pub(crate) fn num_sge(self) -> i32 {
        self.0.num_sge
    }

    /// Its SGE, if it has just one.
    #[inline(always)]
    pub(crate) fn only_sge(self) -> Option<&'a ibv_sge> {
        // SAFETY: `new` was promised a valid list.
        if self.0.num_sge == 1 { unsafe { self.0.sg_list.as_ref() } } else { None }
    }

    /// Its SGEs, if they are within `limit`.
    #[inline(always)]
    pub(crate) fn sges(self, limit: u32) -> Result<&'a [ibv_sge], Refusal> {
        // SAFETY: `new` was promised a valid list.
        unsafe { sge_list(self.0.sg_list, self.0.num_sge as usize, limit) }
    }
}
