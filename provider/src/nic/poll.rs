//! The polling half of a back end: where a CQE has what. `verbs/decode.rs` does the rest, for all NICs.

use std::convert::Infallible;

use ferroce_verbs_abi::{ibv_wc, ibv_wc_status};

use super::Nic;
use crate::Result;
use crate::hw::Ring;

/// The work queue that a CQE is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Send,
    Receive,
}

/// An entry of a CQ.
pub enum Polled<C> {
    /// A NIC's, which names a WQE.
    Cqe(C),
    /// Soft-RoCE's, which the kernel has finished.
    Completion(ibv_wc),
}

/// What an error CQE says.
#[derive(Clone, Copy)]
pub struct CqeError {
    pub status: ibv_wc_status,
    pub vendor_err: u32,
    /// A receive of an SRQ met a page fault. The program is not told, and the receive is posted again.
    pub is_page_fault: bool,
}

/// Where a NIC has left the data of a message, in place of writing it to the request's buffers.
pub struct CqeData<'a> {
    pub ring: &'a Ring,
    pub offset: u32,
    /// The most that can be there.
    pub room: u32,
}

/// A CQE that the NIC has written.
pub trait Cqe<N: Nic>: Copy {
    /// Whether it is a success in this `direction` that holds no data. The quick paths take only those.
    fn is_plain(self, direction: Direction) -> bool;

    /// None if it is about no request.
    fn direction(self) -> Option<Direction>;

    fn qpn(self) -> u32;

    /// The index of a send WQE, or the slot of an SRQ. Bits beyond the size of a send ring may have any value.
    fn wqe_index(self, direction: Direction) -> u32;

    /// The index of a QP's receive WQE, where the NIC vouches for it.
    fn rq_index(self) -> Option<u32>;

    /// What the SRQ of an XRC receive is known by.
    fn xrc_srq(self) -> u32;

    fn error(self) -> Option<CqeError>;

    /// Fills every field of `wc` for a send that has succeeded.
    fn fill_sent(self, entry: &N::SendWrid, wc: &mut ibv_wc);

    /// Fills every field of `wc` for a receive that has succeeded. An XRC receive has no `qp` in this process.
    fn fill_received(self, wr_id: u64, qp: Option<&N::Qp>, wc: &mut ibv_wc);

    /// When the request completed, on the NIC's clock.
    #[inline(always)]
    fn timestamp(self) -> u64 {
        0
    }

    /// The VLAN that a received packet came on, as `ibv_wc_read_cvlan` gives it.
    #[inline(always)]
    fn cvlan(self) -> u16 {
        0
    }
}

/// The CQE of a device that gives only [`Polled::Completion`].
impl<N: Nic> Cqe<N> for Infallible {
    fn is_plain(self, _: Direction) -> bool {
        match self {}
    }
    fn direction(self) -> Option<Direction> {
        match self {}
    }
    fn qpn(self) -> u32 {
        match self {}
    }
    fn wqe_index(self, _: Direction) -> u32 {
        match self {}
    }
    fn rq_index(self) -> Option<u32> {
        match self {}
    }
    fn xrc_srq(self) -> u32 {
        match self {}
    }
    fn error(self) -> Option<CqeError> {
        match self {}
    }
    fn fill_sent(self, _: &N::SendWrid, _: &mut ibv_wc) {}
    fn fill_received(self, _: u64, _: Option<&N::Qp>, _: &mut ibv_wc) {}
}

/// The ring of a CQ, behind its lock. Entries are named by the consumer index, which counts them and wraps.
pub trait CompletionQueue<N: Nic>: Send {
    type Cqe<'a>: Cqe<N>
    where
        Self: 'a;

    /// Whether `ibv_next_poll` gives each CQE back at once, as the stock provider does. Otherwise `ibv_end_poll` does.
    const RELEASES_EACH_CQE: bool = false;

    /// The entry at `index`, if it has been written. This has the barrier that makes it safe to read.
    fn get(&self, index: u32) -> Option<Polled<Self::Cqe<'_>>>;

    /// The data that came with the successful CQE at `index`, if any did.
    #[inline(always)]
    fn data<'a>(&'a self, _index: u32, _: Self::Cqe<'a>, _qp: Option<&'a N::Qp>) -> Option<CqeData<'a>> {
        None
    }

    /// Gives the entries before `consumer_index` back to the NIC.
    fn release(&self, consumer_index: u32);

    /// See [`CqeRing::remove`](crate::queue::CqeRing::remove).
    fn remove(&self, first: u32, unwanted: &mut dyn FnMut(u32) -> bool) -> u32;
}

/// The side of a CQ that any thread may use while another polls.
pub trait Notifier: Send + Sync {
    /// Asks for an event at the next completion.
    fn arm(&self, solicited_only: bool) -> Result<()>;

    /// Notes that the program has read an event.
    fn event(&self) {}

    /// Converts a completion's timestamp to nanoseconds of the wall clock.
    fn wall_clock(&self, timestamp: u64) -> u64 {
        timestamp
    }
}
