//! The parts of a queue that are the same on every NIC.

mod cqe_ring;
mod ledger;
mod outcome;
mod payload;
mod receiver;
mod request;
mod slot_ledger;
mod table;
mod window;

pub use cqe_ring::{CqeFormat, CqeRing, Plain};
pub use ledger::{Done, Entry, Ledger, Origin, Shared, Sources, expect};
pub use outcome::{Outcome, as_invalidated_key};
pub use payload::{Inline, Ordinary, Payload};
pub use receiver::{Posted, Receiver};
pub use request::{Api, Bind, KINDS, Opcodes, Posting, Refusal, Request, SendLimits, Target, Transport};
pub use slot_ledger::{Slot, SlotLedger};
pub use table::{Keyed, Table};
pub use window::Window;
