//! What the card needs of the machine that it is plugged into.

use std::ops::DerefMut;
use std::sync::atomic::AtomicU64;

use super::{Dma, Prefetched, Sge, Span, Wqe};
use crate::Result;
use crate::fabric::{Footprint, Interrupt, ProcessId, QueuedCqe, State};

/// The doorbell registers of the queues' owner, at the time when the card looks at them.
///
/// The defaults suit a host that shows the card every store to a register, as a PCI bus does.
pub trait Doorbells {
    /// `words` registers, at or after the `doorbell` address of a queue's record.
    fn registers(&self, address: u64, words: usize) -> &[AtomicU64];

    /// Whether another thread's store may have replaced the doorbell. Ask after reading the registers.
    fn may_be_overwritten(&self) -> bool {
        false
    }

    /// Whether the registers may hold parts of several doorbells.
    fn may_be_mixed(&self) -> bool {
        false
    }

    /// Whether the card looks on its own account, so that no doorbell need have been rung.
    fn is_unprompted(&self) -> bool {
        false
    }

    /// Stands in for an overwritten doorbell that no record repeats: how many receives an SRQ was given, or whether
    /// a CQ was armed for solicited completions only.
    fn argument(&self) -> u32 {
        0
    }
}

/// How the card gets attention.
pub trait Interrupts {
    /// Raises a completion event or an asynchronous event in a process.
    fn interrupt(&mut self, fabric: &mut State, process: ProcessId, interrupt: Interrupt);

    /// Asks for a call to [`super::Engine::run_send_queue`] at `due`, on the clock of [`crate::now`].
    fn set_timer(&mut self, due: u64, qpn: u32);
}

/// What the card does next with the request at the head of a send queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// Nothing, until [`super::Engine::run_send_queue`] is called again.
    Wait,
    /// It carries the request out.
    Execute,
    /// It completes the request, which it has carried out before.
    Complete,
}

/// A point at which a card may be slow, so that the program's threads meet its work half done.
#[derive(Clone, Copy, PartialEq)]
pub enum Pause {
    /// A CQE's body is written, and its owner byte is not.
    BeforeOwnerByte,
    /// A failed QP's records are sampled, and its queues are not yet flushed that far.
    BeforeFlush,
}

/// Memory of a responder that a request is about to use.
pub enum ResponderAccess<'a> {
    /// What the request's rkey names, or `None` if the key does not allow it.
    #[allow(missing_docs)]
    Remote { rkey: u32, span: Option<Span>, writing: bool },
    /// The next receive of a QP or SRQ. `filled` has a span for each SGE, or is `None` if an lkey is bad.
    #[allow(missing_docs)]
    Receive { qpn: u32, srq: u32, sges: &'a [Sge], filled: Option<&'a [Span]> },
}

/// The machine around the card.
///
/// The methods that have defaults serve a fabric of several processes. A host with one address space needs none.
#[allow(unused_variables)]
pub trait Host: Interrupts {
    /// The fabric's state, or a guard of it.
    type Fabric: DerefMut<Target = State>;
    /// One address space.
    type Memory: Dma;

    /// The memory of a process. Fails if it has died, or cannot be reached.
    fn memory(&mut self, process: ProcessId) -> Result<Self::Memory>;

    /// Whether the card runs send queues. A null NIC leaves them to [`super::Engine::discard_sends`].
    fn runs_sends(&self) -> bool {
        true
    }

    /// Whether the card takes its time and has its transfers checked. If not, it calls none of the next five methods.
    fn is_strict(&self) -> bool {
        false
    }

    /// Says when a request is carried out and when it completes.
    fn next_step(&mut self, fabric: &mut State, qpn: u32, wqe: &Wqe) -> Step {
        Step::Execute
    }

    /// A send or write has been carried out. Says whether its completion waits for [`Step::Complete`].
    fn delays_completion(&mut self, fabric: &mut State, qpn: u32) -> bool {
        false
    }

    /// The request at the head of a QP's send queue has reached a responder in the process `owner`.
    fn check_responder(&mut self, fabric: &mut State, qpn: u32, owner: ProcessId, access: ResponderAccess) {}

    /// The copy for the request at the head of a QP's send queue has met memory that is gone: the requester's own, or
    /// else what [`Self::check_responder`] was last shown.
    fn copy_faulted(&mut self, fabric: &mut State, qpn: u32, in_requester: bool) {}

    /// Lets time pass.
    fn pause(&mut self, pause: Pause) {}

    /// A quicker way to read up to a cache line of pinned memory, of a process that [`Self::memory`] has just found.
    fn memory_for_short_read(&self, process: ProcessId) -> Option<Self::Memory> {
        None
    }

    /// Where the card may keep receive WQEs that it has read ahead.
    fn prefetched(&mut self) -> Option<&mut Option<Prefetched>> {
        None
    }

    /// Runs `copy`, with the fabric unlocked if it can. Afterwards anything that other processes can change may have
    /// changed. Also says whether [`super::Engine::recover`] is needed.
    fn copy_unlocked<T>(&mut self, fabric: &mut Self::Fabric, copy: impl FnOnce() -> T) -> (T, bool) {
        (copy(), false)
    }

    /// Waits until no process is in [`Self::copy_unlocked`], and keeps the fabric locked from then on. The card calls
    /// it before it takes away a right that a copy may rest on, or gives back the copy's buffers.
    fn await_copies(&mut self, fabric: &Self::Fabric) {}

    /// Announces the transfer that comes next. If one in [`Self::copy_unlocked`] conflicts with it, this does what
    /// [`Self::await_copies`] does, so that the two cannot mix their bytes.
    fn order_transfer(&mut self, fabric: &mut Self::Fabric, transfer: Footprint) {}

    /// The index at which another process's inbox takes its next CQE, if it takes one.
    fn inbox_index(&self, process: ProcessId) -> Option<u32> {
        None
    }

    /// Leaves a CQE for a process to store in its own ring, unless that has been done.
    ///
    /// # Safety
    /// `index` must be from [`Self::inbox_index`], with nothing else done on the fabric since. The CQE's address must
    /// be an entry of one of that process's CQs.
    unsafe fn put_in_inbox(&self, process: ProcessId, index: u32, cqe: QueuedCqe) {}

    /// A QP of this process has entered the error state, so receives that it posts from now on need flushing.
    fn qp_failed(&self, process: ProcessId) {}

    /// An RDMA write is landing in another process.
    fn writing_to(&self, fabric: &mut State, process: ProcessId) {}

    /// The card has finished with a send WQE.
    fn send_wqe_done(&mut self, qpn: u32, index: u32, bytes: &[u8]) {}

    /// The card has consumed a receive WQE on behalf of this QP.
    fn receive_wqe_done(&mut self, qpn: u32, index: u32, bytes: &[u8]) {}
}
