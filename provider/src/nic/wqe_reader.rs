//! Reading WQEs back from the rings: to copy data out of a CQE, to explain a failure, or to trace.
//!
//! A poster may be reusing a slot that has been retired. That can spoil a message, but [`Ring`](crate::hw::Ring) keeps
//! every read in bounds.

use ferroce_verbs_abi::{ibv_sge, ibv_wc};

use super::Direction;
use crate::queue::WridTable;
use crate::report::WqeFacts;

/// A ring of receive WQEs.
pub trait ReceiveWqes: Send + Sync {
    /// The buffers of the WQE at `index`.
    fn sges(&self, index: u32) -> impl Iterator<Item = ibv_sge>;
}

/// Where the WQE of a failed request is, which [`WqeReader::search`] found.
pub struct Found {
    pub direction: Direction,
    pub index: u32,
    /// No send request came before it since the QP was reset.
    pub is_first: bool,
}

/// The rings of a QP. `E` is an entry of its send queue's [`WridTable`].
pub trait WqeReader<E> {
    /// The reader of its receive ring.
    type Receives: ReceiveWqes;

    fn receives(&self) -> &Self::Receives;

    /// The send WQE that a CQE would name by `index`, and its buffers.
    fn send(&self, wrids: &WridTable<E>, index: u32) -> Option<(WqeFacts, impl Iterator<Item = ibv_sge>)>;

    /// The indexes of the send WQEs before producer index `head`, the newest first. It may go on past the oldest.
    fn sent_before(&self, head: u32) -> impl Iterator<Item = u32> {
        (1..).map(move |back| head.wrapping_sub(back))
    }

    /// Finds the WQE of an error completion that names none.
    fn search(&self, _: &ibv_wc) -> Option<Found> {
        None
    }
}
