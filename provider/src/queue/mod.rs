//! The parts of a queue that are the same on every NIC.

mod cqe_ring;
mod credits;
mod opcodes;
mod srq_slots;
mod table;
mod wrid;

pub use cqe_ring::{CqeFormat, CqeRing};
pub use credits::{WqCredits, WqHead};
pub use opcodes::Opcodes;
pub use srq_slots::{SlotCursor, SrqSlots, SrqWrids};
pub use table::QueueTable;
pub use wrid::{WqTail, Wrid, WridEntry, WridTable, new_tails};
