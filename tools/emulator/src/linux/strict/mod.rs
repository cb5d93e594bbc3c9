//! `ferroce run --strict`: a card that takes its time, and the checks that this makes possible.
//!
//! A post only shows its WQEs to the card, which notes each with its `wr_id`, its call site and a checksum of its source.
//! The device thread carries them out later. What has changed in between is a finding.

mod asan;
mod delays;
mod findings;
mod memory;
mod receives;
mod regions;
mod sends;
mod site;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use delays::Delays;
use findings::{Mistake, Side};
use receives::{FetchedReceives, ReceiveQueueId};
use sends::{FetchedSends, Pace};
pub use site::Site;

use super::host::ProcessHost;
use super::{Kernel, Machine};
use crate::Few;
use crate::device::{Doorbells, Posted, ResponderAccess};
use crate::fabric::strict::BadMemory;
use crate::fabric::{ProcessId, State};

/// A work request as the program wrote it.
#[derive(Clone, Copy)]
pub struct WorkRequest {
    /// Its `wr_id`.
    pub wr_id: u64,
    /// The address of its first byte, by which its WQE is found. Inline data has none.
    pub address: Option<u64>,
}

/// The requests with data that one call into the provider has posted.
pub struct Postings {
    /// In their order.
    pub requests: Few<WorkRequest>,
    /// Where the program made the call.
    pub site: Arc<Site>,
}

/// What a finding says of a request, and its WQE does not.
#[derive(Clone)]
struct Posting {
    wr_id: u64,
    site: Arc<Site>,
}

impl Postings {
    /// Pairs each request with the latest WQE that has its address and no posting yet. Another thread's WQEs may lie
    /// between them.
    fn attach<'a>(&self, wqes: impl DoubleEndedIterator<Item = (Option<u64>, &'a mut Option<Posting>)>) {
        let mut requests = self.requests.iter().rev().peekable();
        for (address, posting) in wqes.rev().filter(|(_, posting)| posting.is_none()) {
            if let Some(request) = requests.next_if(|request| request.address == address) {
                *posting = Some(Posting { wr_id: request.wr_id, site: self.site.clone() });
            }
            if requests.peek().is_none() {
                break;
            }
        }
    }
}

/// A responder's memory.
#[derive(Clone, Copy)]
enum Target {
    /// What an rkey names.
    Remote,
    /// The next receive of a QP or an SRQ, in this process.
    Receive(ProcessId, ReceiveQueueId),
}

/// What the strict card keeps in one process.
pub(super) struct Strict {
    pub delays: Delays,
    sends: HashMap<u32, FetchedSends>,
    /// The QPs with requests that are held back until the program waits.
    held: Vec<u32>,
    pace: Pace,
    receives: HashMap<ReceiveQueueId, FetchedReceives>,
    regions: regions::Regions,
    /// What the request in progress uses at its responder, if a card would have pinned that.
    pinned_target: Option<Target>,
    printed: findings::Printed,
    /// For the bytes of a checksum.
    scratch: Vec<u8>,
}

/// The strict card, while this process holds the fabric's lock.
pub(super) struct StrictCard<'a> {
    fabric: &'a mut State,
    host: &'a mut ProcessHost,
    strict: &'a mut Strict,
}

impl ProcessHost {
    /// Runs `body` if the card is strict.
    pub(super) fn strictly<T>(
        &mut self,
        fabric: &mut State,
        body: impl FnOnce(&mut StrictCard) -> T,
    ) -> Option<T> {
        let mut strict = self.local.strict.take()?;
        let mut card = StrictCard { fabric, host: self, strict: &mut strict };
        // First, since `body` may forget the receives that they are about.
        card.report_receive_faults();
        let result = body(&mut card);
        self.local.strict = Some(strict);
        Some(result)
    }
}

impl StrictCard<'_> {
    /// See [`crate::device::Host::check_responder`].
    pub fn check_responder(&mut self, qpn: u32, owner: ProcessId, access: ResponderAccess) {
        let is_pinned = |key| self.fabric.owner_of_pinned(key).is_some();
        match access {
            ResponderAccess::Remote { rkey, span, writing } => {
                self.strict.pinned_target = is_pinned(rkey).then_some(Target::Remote);
                self.check_remote(qpn, owner, rkey, span, writing);
            }
            ResponderAccess::Receive { qpn: receiver, srq, sges, filled } => {
                let queue = ReceiveQueueId::of(receiver, srq);
                self.strict.pinned_target =
                    sges.iter().all(|sge| is_pinned(sge.key)).then_some(Target::Receive(owner, queue));
                self.check_receive(self.due_since(qpn), owner, queue, sges, filled);
            }
        }
    }

    /// See [`crate::device::Host::copy_faulted`]. It finds the unmapped pages that were not locked.
    pub fn copy_faulted(&mut self, qpn: u32, in_requester: bool) {
        let unmapped = |side| Mistake::Memory(side, BadMemory::Replaced);
        match self.strict.pinned_target {
            _ if in_requester && self.has_pinned_buffers(qpn) => {
                self.report_send(qpn, 0, unmapped(Side::Local))
            }
            _ if in_requester => {}
            Some(Target::Remote) => self.report_send(qpn, 0, unmapped(Side::Remote)),
            Some(Target::Receive(owner, queue)) => {
                self.leave_receive_fault(owner, queue, BadMemory::Replaced)
            }
            None => {}
        }
    }

    /// A QP is about to be destroyed.
    pub fn forget_qp(&mut self, qpn: u32) {
        self.strict.sends.remove(&qpn);
        self.strict.receives.remove(&ReceiveQueueId::Qp(qpn));
    }

    /// An SRQ is about to be destroyed.
    pub fn forget_srq(&mut self, number: u32) {
        self.strict.receives.remove(&ReceiveQueueId::Srq(number));
    }
}

impl Machine {
    /// Runs `body` if the card is strict.
    pub(super) fn strictly<T>(&mut self, body: impl FnOnce(&mut StrictCard) -> T) -> Option<T> {
        self.host.strictly(&mut self.fabric, body)
    }

    /// Makes this process's part of the card strict, if the fabric is.
    pub(super) fn become_strict(&mut self) {
        let (kernel, settings) = (self.host.kernel, self.fabric.settings);
        if !settings.strict || kernel.null_nic {
            return;
        }
        let shared = &mut self.fabric.processes[self.me.slot()].strict;
        (shared.shadow, shared.locked_kib, shared.receive_fault_count) = (asan::shadow_mapping(), 0, 0);
        self.host.local.strict = Some(Box::new(Strict {
            delays: Delays::new(settings.seed),
            sends: HashMap::new(),
            held: Vec::new(),
            pace: Pace::Still,
            receives: HashMap::new(),
            regions: Default::default(),
            pinned_target: None,
            printed: Default::default(),
            scratch: Vec::new(),
        }));
        if !kernel.is_strict.swap(true, Relaxed) {
            // SAFETY: the function lives as long as the process.
            unsafe { libc::atexit(linger) };
        }
    }

    /// Shows the card what a call into the provider has posted.
    pub(super) fn strict_doorbell(
        &mut self,
        posted: Posted,
        doorbells: &dyn Doorbells,
        postings: Option<&Postings>,
    ) {
        match posted {
            Posted::Send(qpn) => {
                self.engine().read_send_doorbell(qpn, doorbells);
                self.fetch_sends(qpn, postings);
                self.engine().run_send_queue(qpn);
            }
            Posted::Receive(qpn) => {
                self.fetch_receives(ReceiveQueueId::Qp(qpn), postings);
                self.engine().doorbell(posted, doorbells);
            }
            Posted::SharedReceive(number) => {
                self.engine().doorbell(posted, doorbells);
                self.fetch_receives(ReceiveQueueId::Srq(number), postings);
            }
            Posted::Arm(_) => self.engine().doorbell(posted, doorbells),
        }
    }
}

impl Kernel {
    /// Whether this process has opened a device of a strict fabric.
    #[inline(always)]
    pub fn is_strict(&self) -> bool {
        self.is_strict.load(Relaxed)
    }

    /// Call this after each poll of a CQ, if [`Self::is_strict`]. An empty one shows that the program is waiting.
    pub fn after_strict_poll(&'static self, was_empty: bool) {
        let releases = was_empty && self.holds_requests.load(Relaxed);
        // The program may exit on the completion that it has just got, before the device thread can report.
        if (releases || self.own_slot().has_receive_fault.load(Relaxed))
            && let Ok(mut machine) = self.lock_beside_copies()
        {
            machine.strictly(|card| releases.then(|| card.release_held_sends()));
        }
    }
}

/// Holds up an exit while the card has requests to send, or is printing a finding. A real card sends what was posted in
/// less time than a process takes to end, and programs rely on that.
extern "C" fn linger() {
    const INTERVAL: Duration = Duration::from_micros(500);
    /// A request that is still there after this many looks has no peer to take it.
    const LOOKS_AT_REQUESTS: usize = 40;
    /// The lock may never come free: a signal handler can call `exit` on the thread that has it.
    const TRIES_OF_LOCK: usize = 4000;
    let Some(kernel) = Kernel::joined() else { return };
    let _unchecked = super::checkers::Unchecked::begin();
    let look = |attempt| {
        if attempt > 0 {
            std::thread::sleep(INTERVAL);
        }
        let local = kernel.local.try_lock().ok()?;
        Some(local.strict.as_ref().is_none_or(|strict| strict.sends.values().all(FetchedSends::is_idle)))
    };
    (0..TRIES_OF_LOCK).filter_map(look).take(LOOKS_AT_REQUESTS).find(|&is_idle| is_idle);
}
