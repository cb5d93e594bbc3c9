//! The cards that the rig can be, and what the tests must know of each.

use std::mem::offset_of;

use ferroce_kernel_abi::{hns, mlx4, mlx5};
use ferroce_verbs::abi::*;

/// A model of the emulator, with one size of CQE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    /// As `--emulate` names it.
    pub model: &'static str,
    /// The size of a CQE.
    pub cqe_bytes: u32,
    /// Which of RC, UC and UD it has.
    pub kinds: &'static [ibv_qp_type],
    /// The longest message that the provider has to copy to its receive buffer.
    pub copied_bytes: usize,
    /// Where a CQE has the middle byte of its QP number.
    pub qpn_byte: usize,
    /// Where a CQE has the low byte of its WQE's index.
    pub index_byte: usize,
}

#[allow(missing_docs)]
impl Card {
    pub const CX5: Self = Self::mlx5(64);
    pub const CX5_WIDE: Self = Self::mlx5(128);
    pub const CX3: Self = Self::mlx4(64, 32);
    pub const CX3_WIDE: Self = Self::mlx4(128, 0);
    pub const HIP08: Self = Self::hns("hip08", 32, &[IBV_QPT_RC]);
    pub const HIP09: Self = Self::hns("hip09", 64, &[IBV_QPT_RC, IBV_QPT_UD]);
    pub const ALL: [Self; 6] =
        [Self::CX5, Self::CX5_WIDE, Self::CX3, Self::CX3_WIDE, Self::HIP08, Self::HIP09];

    const fn mlx5(cqe_bytes: usize) -> Self {
        let start = cqe_bytes - size_of::<mlx5::Cqe>();
        Self {
            model: "cx5",
            kinds: &[IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD],
            cqe_bytes: cqe_bytes as u32,
            copied_bytes: cqe_bytes / 2,
            qpn_byte: start + offset_of!(mlx5::Cqe, opcode_qpn) + 2,
            index_byte: start + offset_of!(mlx5::Cqe, wqe_counter) + 1,
        }
    }

    const fn mlx4(cqe_bytes: u32, start: usize) -> Self {
        Self {
            model: "cx3",
            kinds: &[IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD],
            cqe_bytes,
            copied_bytes: 0,
            qpn_byte: start + offset_of!(mlx4::Cqe, qpn) + 2,
            index_byte: start + offset_of!(mlx4::Cqe, wqe_counter) + 1,
        }
    }

    const fn hns(model: &'static str, cqe_bytes: u32, kinds: &'static [ibv_qp_type]) -> Self {
        Self {
            model,
            kinds,
            cqe_bytes,
            copied_bytes: cqe_bytes as usize - size_of::<hns::Cqe>(),
            qpn_byte: offset_of!(hns::Cqe, detail_qpn) + 1,
            index_byte: offset_of!(hns::Cqe, wqe_index),
        }
    }
}

/// Makes a test, for each card, of each of these functions that take a [`Card`].
#[macro_export]
macro_rules! on_each_card {
    (@card $module:ident $card:ident [$($test:ident)*]) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test($crate::Card::$card)
            })*
        }
    };
    (@cards $tests:tt $($module:ident $card:ident)*) => {
        $($crate::on_each_card!(@card $module $card $tests);)*
    };
    ($($test:ident),* $(,)?) => {
        $crate::on_each_card!(
            @cards [$($test)*] cx5 CX5 cx5_wide CX5_WIDE cx3 CX3 cx3_wide CX3_WIDE hip08 HIP08 hip09 HIP09
        );
    };
}
