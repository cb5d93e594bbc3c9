//! Faults that the player adds to what ferroce wrote, to show that the comparison can fail.

use super::ring::SendRing;
use crate::model::Family;

/// What to spoil.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Fault {
    /// The WQE is marked for another lap. mlx5 has no owner bit: there it is the WQE's index
    WrongOwner,
    /// The WQE is published before it is written. On mlx5 the record publishes it
    EarlyOwner,
    /// The stores to the BAR are lost
    MissingDoorbell,
    /// Two neighbouring words of the WQE change places
    SwappedField,
}

impl Fault {
    pub(super) fn before_call(self, ring: &mut SendRing) {
        match (self, ring.family) {
            (Self::EarlyOwner, Family::Mlx5) => ring.record().change(|record| {
                let next = u16::from_be_bytes([record[2], record[3]]).wrapping_add(1);
                record[2..].copy_from_slice(&next.to_be_bytes());
            }),
            (Self::EarlyOwner, _) => ring.publishes_early = true,
            _ => {}
        }
    }

    pub(super) fn after_call(self, ring: &SendRing) {
        ring.next_slot().change(|wqe| match self {
            Self::WrongOwner => wqe[usize::from(ring.family == Family::Mlx5)] ^= 0x80,
            Self::SwappedField => wqe[if ring.family == Family::Hns { 4..12 } else { 8..16 }].rotate_left(4),
            _ => {}
        });
    }
}
