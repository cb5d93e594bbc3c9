//! A send request as an encoder sees it, whichever posting API it came through.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use ferroce_verbs_abi::*;

use crate::hw::{Segment, barrier, opaque};
use crate::nic::Nic;
use crate::verbs::Ah;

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

impl Transport {
    /// The transport that is `number as u8`: a function's generic parameter cannot be an enumeration.
    #[inline(always)]
    pub const fn numbered(number: u8) -> Self {
        [Self::Connected, Self::Datagram, Self::Xrc][number as usize]
    }
}

/// How a request is posted. Wherever an encoder is inlined, this is a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posting {
    /// As the only one of an `ibv_post_send`. The program has probably just stored its fields.
    Alone,
    /// As one of any number, through `ibv_post_send`.
    InList,
    /// Through `ibv_wr_*`, which may take it back until the list is complete.
    Revocable,
}

impl Posting {
    /// For a NIC that runs a WQE as soon as its owner bit says so: whether that bit waits for the end of the list.
    /// Where barriers cost something, one then serves all requests.
    #[inline(always)]
    pub fn defers(self) -> bool {
        self == Self::Revocable || !barrier::TO_DEVICE_IS_FREE
    }

    /// The bytes of a request's only SGE.
    #[inline(always)]
    pub fn load(self, sge: &ibv_sge) -> Segment {
        if self == Self::InList { Segment::of_sge(sge) } else { Segment::of_fresh_sge(sge) }
    }
}

/// The call that a request came through. Stock providers give different errors for the same mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// `ibv_post_send`.
    PostSend,
    /// `ibv_wr_*`.
    Builder,
    /// `ibv_post_recv` and `ibv_post_srq_recv`.
    PostReceive,
}

/// The rule that a work request breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// As wide as the values that it shares a `Result` with, or the two get packed into one register.
#[repr(u32)]
#[allow(missing_docs)]
pub enum Refusal {
    NotReady,
    QueueFull,
    TooManySges,
    InlineTooLong,
    InlineAboveMtu,
    Opcode,
    CannotInline,
    NullPointer,
    MessageTooLong,
    SgeTooLong,
    LargerThanWqe,
    AtomicOperand,
    WindowTooLong,
    Misordered,
    /// A common path leaves the request to the general one, which never answers so.
    Uncommon,
}

impl Refusal {
    /// The rule, in a user's words.
    pub fn rule(self) -> &'static str {
        match self {
            Self::NotReady => "the QP's state does not allow it yet",
            Self::Uncommon => "it needs the general path",
            Self::QueueFull => "the queue is full",
            Self::TooManySges => "it has more SGEs than the queue takes",
            Self::InlineTooLong => "its inline data is longer than max_inline_data",
            Self::InlineAboveMtu => "its inline data is longer than path_mtu, which this device cannot send",
            Self::Opcode => "this QP does not support the operation",
            Self::CannotInline => "only SEND and RDMA WRITE can have inline data",
            Self::NullPointer => "its SGE list, address handle or memory window is NULL",
            Self::MessageTooLong => "its SGEs add up to 4 GiB or more",
            Self::SgeTooLong => "one of its SGEs is 2 GiB or longer",
            Self::LargerThanWqe => {
                "it is larger than the operations in the QP's send_ops_flags left room for"
            }
            Self::AtomicOperand => {
                "an atomic needs one SGE of 8 bytes, and a remote address that is a multiple of 8"
            }
            Self::WindowTooLong => "a memory window cannot be longer than 2 GiB",
            Self::Misordered => {
                "each ibv_wr_* operation needs its own data and, on UD and XRC, its own target"
            }
        }
    }
}

/// A set of `IBV_WR_*` opcodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcodes(u32);

#[allow(missing_docs)]
impl Opcodes {
    pub const NONE: Self = Self(0);
    pub const SEND: Self = Self::of(&[IBV_WR_SEND, IBV_WR_SEND_WITH_IMM]);
    pub const WRITE: Self = Self::of(&[IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM]);
    pub const READ: Self = Self::of(&[IBV_WR_RDMA_READ]);
    pub const ATOMIC: Self = Self::of(&[IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD]);
    pub const SEND_INVALIDATE: Self = Self::of(&[IBV_WR_SEND_WITH_INV]);
    /// The operations that change a memory key, and carry no data.
    pub const WINDOW: Self = Self::of(&[IBV_WR_BIND_MW, IBV_WR_LOCAL_INV]);
    /// The operations that Linux 6.2 added.
    pub const PERSISTENT: Self = Self::of(&[IBV_WR_FLUSH, IBV_WR_ATOMIC_WRITE]);
    /// The transfers that carry immediate data, or a key.
    pub const WITH_WORD: Self =
        Self::of(&[IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM]).and(Self::SEND_INVALIDATE);
    /// The operations whose data the WQE can hold.
    pub const INLINE: Self = Self::SEND.and(Self::WRITE).and(Self::SEND_INVALIDATE);

    pub const fn of(opcodes: &[ibv_wr_opcode]) -> Self {
        match opcodes {
            [] => Self::NONE,
            [first, rest @ ..] => Self(1 << *first).and(Self::of(rest)),
        }
    }

    /// The operations that the InfiniBand specification gives a type of QP.
    pub const fn of_qp_type(kind: ibv_qp_type) -> Self {
        let unreliable = Self::INLINE.and(Self::WINDOW);
        match kind {
            IBV_QPT_UD => Self::SEND,
            IBV_QPT_UC => unreliable,
            IBV_QPT_RC | IBV_QPT_XRC_SEND => {
                unreliable.and(Self::READ).and(Self::ATOMIC).and(Self::PERSISTENT)
            }
            _ => Self::NONE,
        }
    }

    /// The operations named by `IBV_QP_EX_WITH_*` flags. The first eleven flags are the opcodes' own bits.
    pub const fn from_send_ops(flags: u64) -> Self {
        let later = (IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE) as u64;
        let shift = IBV_WR_FLUSH - IBV_QP_EX_WITH_FLUSH.trailing_zeros();
        let unknown = flags >> (IBV_QP_EX_WITH_ATOMIC_WRITE.trailing_zeros() + 1) != 0;
        Self((flags & !later) as u32 | ((flags & later) as u32) << shift | (unknown as u32) << 31)
    }

    /// The union.
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The difference.
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline(always)]
    pub const fn has(self, opcode: ibv_wr_opcode) -> bool {
        opcode < 16 && self.0 >> opcode & 1 != 0
    }

    /// All ones if it has an opcode, which is below 16, and else zero. This takes no load and no branch.
    #[inline(always)]
    pub const fn mask(self, opcode: ibv_wr_opcode) -> u32 {
        (self.0.reverse_bits().wrapping_shl(opcode) as i32 >> 31) as u32
    }
}

/// What a send queue takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendLimits {
    /// Requests in flight.
    pub requests: u32,
    /// SGEs in a request.
    pub sges: u32,
    /// Inline bytes in a request.
    pub inline: u32,
    /// Operations.
    pub opcodes: Opcodes,
}

/// Where a request of a QP that is not connected goes.
#[allow(missing_docs)]
pub enum Target<'a, N: Nic> {
    Datagram { address: &'a N::Address, qpn: u32, qkey: u32 },
    Srq(u32),
}

impl<N: Nic> Target<'_, N> {
    /// # Safety
    /// The handle must be null, or live and of this NIC.
    #[inline(always)]
    pub unsafe fn datagram(handle: *mut ibv_ah, qpn: u32, qkey: u32) -> Result<Self, Refusal> {
        // SAFETY: the caller's promise.
        let handle = unsafe { handle.cast::<Ah<N>>().as_ref() }.ok_or(Refusal::NullPointer)?;
        Ok(Self::Datagram { address: &handle.address, qpn, qkey })
    }
}

/// The operands of `IBV_WR_BIND_MW`.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)]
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

/// How many values [`Request::kind`] has. Encoders look each up in a table, because real traffic mixes them.
pub const KINDS: usize = 16 * 8;

/// A request whose opcode the queue supports. Pass it only to inlined functions: once it is in memory, the compiler
/// no longer knows its constants. Each accessor says which opcodes it has a meaning for.
pub struct Request<'a, N> {
    wr: &'a ibv_send_wr,
    /// These two are loaded once: after each store to a ring, the compiler would load them again.
    opcode: ibv_wr_opcode,
    flags: u32,
    /// A constant wherever an encoder is inlined.
    pub transport: Transport,
    /// Likewise.
    pub posting: Posting,
    /// Likewise: it is known to be a send, a write or a read, and to invalidate no key.
    pub is_basic: bool,
    /// How many requests the queue took before this one, since its last reset.
    pub ordinal: u32,
    nic: PhantomData<N>,
}

impl<N> Clone for Request<'_, N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<N> Copy for Request<'_, N> {}

impl<'a, N: Nic> Request<'a, N> {
    /// # Safety
    /// The handles in `wr` that its opcode and `transport` give a meaning must be null, or live and of this NIC.
    #[inline(always)]
    pub unsafe fn new(wr: &'a ibv_send_wr, transport: Transport, posting: Posting, ordinal: u32) -> Self {
        let (opcode, flags) = (wr.opcode, wr.send_flags);
        Self { wr, opcode, flags, transport, posting, is_basic: false, ordinal, nic: PhantomData }
    }

    /// The same request, if it is known whether it [`Self::is_basic`].
    #[inline(always)]
    pub fn known_basic(self, is_basic: bool) -> Self {
        Self { is_basic, ..self }
    }

    /// The program's name for the request.
    #[inline(always)]
    pub fn id(self) -> u64 {
        self.wr.wr_id
    }

    /// One of `IBV_WR_*`, all of which are below 16.
    #[inline(always)]
    pub fn opcode(self) -> ibv_wr_opcode {
        self.opcode % 16
    }

    /// `IBV_SEND_*` bits. [`Payload`] says whether the data is inline, whatever they do.
    #[inline(always)]
    pub fn flags(self) -> u32 {
        self.flags
    }

    /// The row for this opcode and these of its three lowest flags, in a table of [`KINDS`] rows.
    #[inline(always)]
    pub fn kind(self, flags: u32) -> usize {
        self.opcode() as usize * 8 + flags as usize % 8
    }

    /// Immediate data, which is big-endian, or the key to invalidate, which is not.
    #[inline(always)]
    pub fn immediate(self) -> u32 {
        // SAFETY: both members are 32-bit integers.
        unsafe { self.wr.__bindgen_anon_1.imm_data }
    }

    /// For reads and writes: the remote address and its key.
    #[inline(always)]
    pub fn remote(self) -> (u64, u32) {
        // SAFETY: the member is all integers.
        unsafe { (self.wr.wr.rdma.remote_addr, self.wr.wr.rdma.rkey) }
    }

    /// The same as the bytes of an `ibv_sge` with that address, and the key for its length.
    #[inline(always)]
    pub fn load_remote(self) -> Segment {
        if self.posting == Posting::InList {
            // SAFETY: the union is longer than an SGE, and all integers.
            return Segment::of_sge(unsafe { &*(&raw const self.wr.wr).cast() });
        }
        Segment::new(self.remote().0, 0).with_word(2, self.remote().1)
    }

    /// For atomics. `IBV_WR_ATOMIC_WRITE` and `IBV_WR_FLUSH` use [`Self::remote`] and the fields behind it:
    /// `swap` is the value to write or the length to flush, and `rkey` has a flush's type and, above it, level.
    #[inline(always)]
    pub fn atomic(self) -> ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
        // SAFETY: the member is all integers.
        unsafe { self.wr.wr.atomic }
    }

    /// For atomics: what to swap in or to add, and what to compare with.
    #[inline(always)]
    pub fn operands(self) -> (u64, u64) {
        let (atomic, swaps) = (self.atomic(), self.opcode() == IBV_WR_ATOMIC_CMP_AND_SWP);
        (
            select_unpredictable(swaps, atomic.swap, atomic.compare_add),
            select_unpredictable(swaps, atomic.compare_add, 0),
        )
    }

    /// Where it goes, if that is not known from the QP. `ibv_wr_*` gives that apart.
    #[inline(always)]
    pub fn target(self) -> Result<Option<Target<'a, N>>, Refusal> {
        match self.transport {
            Transport::Connected => Ok(None),
            Transport::Xrc => Ok(Some(Target::Srq(self.target_srq()))),
            // SAFETY: the member is a pointer and integers, and `new` was promised that the handle is one of ours.
            Transport::Datagram => unsafe {
                let target = self.wr.wr.ud;
                Target::datagram(target.ah, target.remote_qpn, target.remote_qkey).map(Some)
            },
        }
    }

    /// For XRC: the target SRQ.
    #[inline(always)]
    pub fn target_srq(self) -> u32 {
        // SAFETY: the member is an integer.
        unsafe { self.wr.qp_type.xrc.remote_srqn }
    }

    /// For `IBV_WR_BIND_MW`.
    #[inline(always)]
    pub fn bind(self) -> Result<Bind, Refusal> {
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
            None => {
                std::hint::cold_path();
                (opaque(range.length as usize) == 0).then_some(0).ok_or(Refusal::NullPointer)?
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn send_ops_flags_name_their_opcodes() {
        let named = |flag: u32| Opcodes::from_send_ops(flag.into());
        assert_eq!(named(IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM), Opcodes::SEND);
        assert_eq!(named(IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV), Opcodes::WINDOW);
        assert_eq!(named(IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE), Opcodes::PERSISTENT);
        for unknown in [1 << 13, 1 << 14, 1 << 40] {
            assert_ne!(
                Opcodes::from_send_ops(unknown).without(Opcodes::of_qp_type(IBV_QPT_RC)),
                Opcodes::NONE
            );
        }
    }
}
