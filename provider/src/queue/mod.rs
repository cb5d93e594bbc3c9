//! The parts of a queue that are the same on every NIC.

mod cqe_ring;
mod free_list;
mod ledger;
mod outcome;
mod payload;
mod request;
mod table;
mod window;

pub use cqe_ring::{CqeFormat, CqeRing};
pub use free_list::FreeList;
pub use ledger::{Done, Entry, Ledger, Origin, Receiver, Shared, SlotLedger, Sources};
pub use outcome::{Outcome, as_invalidated_key};
pub use payload::{Inline, Ordinary, Payload};
pub use request::{Api, Bind, KINDS, Opcodes, Posting, Refusal, Request, SendLimits, Target, Transport};
pub use table::{Keyed, Table};
pub use window::Window;
