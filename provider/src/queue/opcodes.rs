//! Sets of send operations.

use ferroce_verbs_abi::*;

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
    /// The operations that have SGEs or inline data.
    pub const WITH_DATA: Self = Self::INLINE.and(Self::READ).and(Self::ATOMIC);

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
