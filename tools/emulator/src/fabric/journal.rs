//! The record of a completion in progress, which lets another process finish it.

use zerocopy::FromZeros;

use super::Cursor;

/// The bytes of a CQE.
#[derive(Clone, Copy, FromZeros)]
pub struct Cqe {
    /// The entry, of which the ring's stride counts.
    pub bytes: [u8; 128],
    /// The device leaves the bytes before this one as they are.
    pub first: u8,
    /// The byte that gives the entry to the program. It is written last.
    pub owner: u8,
}

/// The kind of queue that a completed WQE came from.
#[derive(Clone, Copy, FromZeros)]
#[repr(u8)]
pub(crate) enum QueueKind {
    Send = 0,
    Receive,
    Srq,
}

/// One completion, recorded before any of it is done.
///
/// The writer is often a peer, and a peer can be killed halfway. Whoever takes the lock from it replays the
/// record, so the survivor's WQE is completed exactly once. Each process has its own, which stays in its cache.
#[derive(Clone, Copy, FromZeros)]
#[repr(align(64))]
pub(crate) struct CqeJournal {
    pub pending: bool,
    pub source: QueueKind,
    pub queue: u32,
    pub cursor: Cursor,
    pub cq: u32,
    pub counter: u32,
    pub solicited: bool,
    /// The CQE goes to the inbox of the CQ's owner, at `inbox_index`.
    pub by_inbox: bool,
    pub inbox_index: u32,
    pub cqe: Cqe,
}
