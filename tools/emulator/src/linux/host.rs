//! A process as the card's host: its ways into memory, its timers, and its interrupts.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, MutexGuard};

use super::cm::Channels;
use super::direct::DirectQueues;
use super::events::Listeners;
use super::pages::PagePool;
use super::peers::Peers;
use super::strict::Strict;
use super::timers::Timers;
use super::{Kernel, ProcessMemory, trace};
use crate::device::{Host, Interrupts, Pause, Prefetched, ResponderAccess, Step, Wqe};
use crate::fabric::daemon::Link;
use crate::fabric::{Footprint, Interrupt, Locked, ProcessId, QueuedCqe, State};
use crate::{Result, report};

/// What one process keeps for itself. A forked child starts afresh.
#[derive(Default)]
pub(super) struct Local {
    /// Who this process is on the fabric, once it has a slot.
    pub me: Option<ProcessId>,
    pub link: Option<Link>,
    pub peers: Peers,
    /// When each waiting QP retransmits.
    pub timers: Timers,
    /// When our inbox closes, if the device thread has found it open.
    pub lease_end: Option<u64>,
    /// Until then, tearing down a QP waits for no peer.
    pub no_grace_until: u64,
    /// Where events go.
    pub listeners: Listeners,
    pub cm: Channels,
    pub direct: DirectQueues,
    /// Backs BAR pages and device memory.
    pub pages: PagePool,
    /// The bytes that Linux would have pinned.
    pub pinned: Arc<AtomicU64>,
    pub prefetched: Option<Prefetched>,
    /// There is none unless the fabric is strict and this process has opened a device.
    pub strict: Option<Box<Strict>>,
}

/// This process, while it holds the fabric's lock.
pub(super) struct ProcessHost {
    pub kernel: &'static Kernel,
    pub me: ProcessId,
    pub local: MutexGuard<'static, Local>,
    /// Other processes may be in [`Host::copy_unlocked`], and so may this one.
    pub beside_copies: bool,
}

/// The CPU that we run on, plus one.
pub(super) fn this_cpu() -> u32 {
    rustix::thread::sched_getcpu() as u32 + 1
}

impl ProcessHost {
    /// A process's memory, in which a bad address gives EFAULT.
    pub fn checked_memory(&mut self, process: ProcessId) -> Result<ProcessMemory> {
        Ok(ProcessMemory::new(self.route(process)?, process == self.me))
    }

    #[inline(always)]
    fn route(&mut self, process: ProcessId) -> Result<super::memory::Route> {
        let Local { peers, link, .. } = &mut *self.local;
        peers.route(&self.kernel.shared, link.as_ref(), self.me, process)
    }
}

impl Interrupts for ProcessHost {
    fn interrupt(&mut self, fabric: &mut State, process: ProcessId, interrupt: Interrupt) {
        let Some(target) = fabric.processes.get_mut(process.slot()).filter(|target| target.id == process)
        else {
            return;
        };
        let Some(entry) = target.interrupts.get_mut(target.interrupt_count as usize) else {
            return report(format!(
                "an event is lost: a stopped process has {} waiting",
                target.interrupt_count
            ));
        };
        *entry = interrupt;
        target.interrupt_count += 1;
        if process != self.me {
            self.kernel.shared.slot(process.slot()).wake();
        }
    }

    fn set_timer(&mut self, due: u64, qpn: u32) {
        if self.local.timers.add(due, qpn) {
            self.kernel.own_slot().wake();
        }
    }
}

impl Host for ProcessHost {
    type Fabric = Locked;
    type Memory = ProcessMemory;

    #[inline(always)]
    fn memory(&mut self, process: ProcessId) -> Result<ProcessMemory> {
        let route = self.route(process)?;
        if process != self.me {
            return Ok(ProcessMemory::new(route, false));
        }
        // SAFETY: only the engine calls this. It reads and writes in order only the rings and records of live queues,
        // which the callers of `File::ioctl` and `File::write` keep mapped.
        Ok(unsafe { ProcessMemory::own_rings(route) })
    }

    fn runs_sends(&self) -> bool {
        !self.kernel.null_nic
    }

    #[inline(always)]
    fn is_strict(&self) -> bool {
        self.local.strict.is_some()
    }

    #[cold]
    fn next_step(&mut self, fabric: &mut State, qpn: u32, wqe: &Wqe) -> Step {
        self.strictly(fabric, |card| card.next_step(qpn, wqe)).unwrap_or(Step::Execute)
    }

    #[cold]
    fn delays_completion(&mut self, fabric: &mut State, qpn: u32) -> bool {
        self.strictly(fabric, |card| card.delay_completion(qpn)).unwrap_or(false)
    }

    #[cold]
    fn check_responder(&mut self, fabric: &mut State, qpn: u32, owner: ProcessId, access: ResponderAccess) {
        self.strictly(fabric, |card| card.check_responder(qpn, owner, access));
    }

    fn copy_faulted(&mut self, fabric: &mut State, qpn: u32, in_requester: bool) {
        self.strictly(fabric, |card| card.copy_faulted(qpn, in_requester));
    }

    fn pause(&mut self, pause: Pause) {
        self.local.strict.iter_mut().for_each(|strict| strict.delays.pause(pause));
    }

    #[inline(always)]
    fn memory_for_short_read(&self, process: ProcessId) -> Option<ProcessMemory> {
        let route = self.local.peers.file_route(&self.kernel.shared, self.me, process)?;
        Some(ProcessMemory::new(route, false))
    }

    fn prefetched(&mut self) -> Option<&mut Option<Prefetched>> {
        Some(&mut self.local.prefetched)
    }

    #[inline(always)]
    fn copy_unlocked<T>(&mut self, fabric: &mut Locked, copy: impl FnOnce() -> T) -> (T, bool) {
        if !self.beside_copies {
            return (copy(), false);
        }
        let (outcome, abandoned) = fabric.unlocked(copy);
        if abandoned {
            self.kernel.repeat_wakeups(fabric);
        }
        self.kernel.collect_cqes();
        (outcome, abandoned)
    }

    #[inline]
    fn await_copies(&mut self, fabric: &Locked) {
        if std::mem::take(&mut self.beside_copies) {
            fabric.await_copies();
        }
    }

    #[inline(always)]
    fn order_transfer(&mut self, fabric: &mut Locked, transfer: Footprint) {
        fabric.processes[self.me.slot()].transfer = transfer;
        if fabric.copiers().any(|copier| fabric.processes[copier.slot()].transfer.conflicts_with(&transfer)) {
            self.await_copies(fabric);
        }
    }

    fn inbox_index(&self, process: ProcessId) -> Option<u32> {
        self.kernel.shared.inbox(process.slot())?.next_number()
    }

    unsafe fn put_in_inbox(&self, process: ProcessId, index: u32, cqe: QueuedCqe) {
        if let Some(inbox) = self.kernel.shared.inbox(process.slot()) {
            // SAFETY: the caller vouches for `index`.
            unsafe { inbox.put(index, cqe) };
        }
    }

    fn qp_failed(&self, process: ProcessId) {
        self.kernel.shared.slot(process.slot()).has_failed_qp.store(true, SeqCst);
        fence(SeqCst);
    }

    fn writing_to(&self, fabric: &mut State, process: ProcessId) {
        let (written_from, cpu) = (&mut fabric.processes[process.slot()].written_from, this_cpu());
        // Without a store, the line stays in both caches.
        if *written_from != cpu {
            *written_from = cpu;
        }
    }

    fn send_wqe_done(&mut self, qpn: u32, index: u32, bytes: &[u8]) {
        trace::tell(|observer| observer.send_wqe(qpn, index, bytes));
    }

    fn receive_wqe_done(&mut self, qpn: u32, index: u32, bytes: &[u8]) {
        trace::tell(|observer| observer.receive_wqe(qpn, index, bytes));
    }
}
