//! The locked fabric, with what this process keeps beside it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, MutexGuard};

use rustix::process::{PTracer, set_ptracer};

use super::Kernel;
use super::events::Listeners;
use super::pages::PagePool;
use super::peers::{Peer, own_memory_file};
use crate::Result;
use crate::fabric::inbox::LEASE_NANOSECONDS;
use crate::fabric::keeper::Link;
use crate::fabric::{Event, Notice, ProcessId, State, Subject};
use crate::trace::report;

/// How often events are offered again to a descriptor that was full.
const BACKLOG_NANOSECONDS: u64 = 10_000_000;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: libc::c_int, old: &mut libc::c_int) -> libc::c_int;
}
const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;

/// What one process keeps for itself. A forked child starts afresh.
pub struct Local {
    me: ProcessId,
    pub(super) link: Option<Link>,
    /// By seat, as far as any is known.
    pub(super) peers: Vec<Option<Peer>>,
    /// When each waiting QP retransmits.
    timers: BinaryHeap<Reverse<(u64, u32)>>,
    /// When our inbox closes, if the device thread has found it open.
    lease_end: Option<u64>,
    /// Where events go.
    pub listeners: Listeners,
    pub(crate) cm: crate::cm::Channels,
    /// Backs BAR pages and device memory.
    pub pages: PagePool,
    pub(crate) pinned: Arc<AtomicU64>,
    pub(crate) prefetched: Option<crate::engine::Prefetched>,
}

impl Local {
    /// What Linux would show as `VmPin`.
    pub fn pinned_bytes(&self) -> u64 {
        self.pinned.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(super) fn new(link: Option<Link>) -> Self {
        Self {
            me: ProcessId::NONE,
            link,
            peers: Vec::new(),
            timers: BinaryHeap::new(),
            lease_end: None,
            listeners: Listeners::default(),
            cm: Default::default(),
            pages: PagePool::default(),
            pinned: Arc::default(),
            prefetched: None,
        }
    }
}

/// The fabric, locked.
#[allow(missing_docs)]
pub struct Machine {
    pub kernel: &'static Kernel,
    pub me: ProcessId,
    pub fabric: Locked,
    pub local: MutexGuard<'static, Local>,
    cancel_state: libc::c_int,
    /// Other processes may be in [`Self::copy_aside`], and so may this one.
    beside_copies: bool,
}

/// The fabric's [`State`], for as long as its [`Machine`] lasts.
pub struct Locked(&'static mut State);

impl std::ops::Deref for Locked {
    type Target = State;

    fn deref(&self) -> &State {
        self.0
    }
}

impl std::ops::DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut State {
        self.0
    }
}

impl Machine {
    #[inline(always)]
    pub(super) fn enter(kernel: &'static Kernel, mut local: MutexGuard<'static, Local>) -> Result<Self> {
        let arriving = local.me == ProcessId::NONE;
        if arriving {
            local.me = kernel.shared.take_seat()?;
            kernel.seat.store(local.me.seat(), Relaxed);
        }
        let (me, mut cancel_state) = (local.me, 0);
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state);
        let abandoned = kernel.shared.lock(me);
        // SAFETY: we hold the lock until `drop`, and `Locked` cannot be moved out of a `Machine`.
        let fabric = Locked(unsafe { &mut *kernel.shared.state() });
        let mut machine = Self { kernel, me, fabric, local, cancel_state, beside_copies: true };
        if abandoned {
            machine.finish_abandoned_work();
        }
        if arriving {
            machine.await_copies();
            machine.release_process(me.seat());
            machine.fabric.processes[me.seat()].id = me;
            kernel.shared.inbox(me.seat()).inspect(|inbox| inbox.clear());
            kernel.inbox.store(me.seat(), Release);
        }
        kernel.collect_cqes();
        machine.deliver_notices();
        Ok(machine)
    }

    /// Waits until no process is copying without the lock. Call it before taking away a right that a copy may rest on,
    /// or giving back its buffers. From then on the fabric stays locked throughout.
    pub(crate) fn await_copies(&mut self) {
        if std::mem::take(&mut self.beside_copies) {
            self.kernel.shared.await_lanes(self.me);
        }
    }

    /// Runs `copy` with the fabric unlocked, if it can. Afterwards, anything that other processes can change may have.
    #[inline(always)]
    pub(crate) fn copy_aside<T>(&mut self, copy: impl FnOnce() -> T) -> T {
        let shared = &self.kernel.shared;
        let lane = self.beside_copies.then(|| shared.step_aside(self.me)).flatten();
        let outcome = copy();
        if let Some(lane) = lane {
            lane.unlock();
            let abandoned = shared.lock(self.me);
            // SAFETY: as in `enter`. The borrow of `self` has kept everyone from the old reference.
            self.fabric = Locked(unsafe { &mut *shared.state() });
            if abandoned {
                self.finish_abandoned_work();
            }
            self.kernel.collect_cqes();
        }
        outcome
    }

    /// Prepares this process to own queues: peers can reach its memory, and its notices are served.
    pub fn activate(&mut self) -> Result<()> {
        let (kernel, me) = (self.kernel, self.me);
        if self.fabric.processes[me.seat()].active {
            return Ok(());
        }
        if self.local.link.is_none() {
            // The fabric goes on without its keeper, among processes that can reach each other directly.
            self.local.link = kernel.address.as_ref().and_then(|address| address.connect().ok());
        }
        if let Some(link) = &self.local.link {
            if let Some(ancestor) = link.ancestor {
                // Without Yama this fails, and is not needed.
                let _ = set_ptracer(PTracer::ProcessID(ancestor));
            }
            if let Ok(memory) = own_memory_file() {
                let _ = link.offer_memory(me, memory.as_fd());
            }
        }
        if !kernel.null_nic {
            super::spawn("ferroce-device", move || kernel.serve())?;
        }
        self.fabric.processes[me.seat()].active = true;
        Ok(())
    }

    /// Raises an interrupt in a process.
    pub fn notify(&mut self, process: ProcessId, notice: Notice) {
        let Some(target) =
            self.fabric.processes.get_mut(process.seat()).filter(|target| target.id == process)
        else {
            return;
        };
        let Some(slot) = target.notices.get_mut(target.notice_count as usize) else {
            return report(format!(
                "an event is lost: a stopped process has {} waiting",
                target.notice_count
            ));
        };
        *slot = notice;
        target.notice_count += 1;
        if process != self.me {
            self.kernel.shared.seat(process.seat()).wake();
        }
    }

    /// Gives every open context of a device an event of a port, or with port 0 of the device itself.
    pub fn broadcast(&mut self, device: u8, port: u8, event: Event) {
        let active = self.fabric.processes.iter().filter(|process| process.active);
        for process in active.map(|process| process.id).collect::<Vec<_>>() {
            self.notify(process, Notice { subject: Subject::Device, event, port, number: device.into() });
        }
    }

    #[inline(always)]
    fn deliver_notices(&mut self) {
        // A store would take the line from the cache of any peer that reads it.
        if self.fabric.processes[self.me.seat()].notice_count != 0 {
            self.deliver_waiting_notices();
        }
    }

    fn deliver_waiting_notices(&mut self) {
        let seat = self.me.seat();
        let count = std::mem::take(&mut self.fabric.processes[seat].notice_count) as usize;
        let (was_behind, mut new_deadline) = (self.local.listeners.has_backlog(), false);
        for index in 0..count {
            let notice = self.fabric.processes[seat].notices[index];
            match notice.subject {
                Subject::CmEvent | Subject::CmTimer => new_deadline |= self.cm_receive(&notice),
                _ => self.local.listeners.deliver(&notice),
            }
        }
        if new_deadline || !was_behind && self.local.listeners.has_backlog() {
            self.kernel.shared.seat(self.me.seat()).wake();
        }
    }

    /// Has the device thread run a QP of ours at `due`.
    pub(crate) fn set_timer(&mut self, due: u64, qpn: u32) {
        if self.local.timers.peek().is_none_or(|first| due < first.0.0) {
            self.kernel.shared.seat(self.me.seat()).wake();
        }
        self.local.timers.push(Reverse((due, qpn)));
    }

    /// Does what is due, and says when more will be.
    pub(super) fn run_timers(&mut self) -> Option<u64> {
        let now = crate::now();
        while let Some(&Reverse((_, qpn))) = self.local.timers.peek().filter(|first| first.0.0 <= now) {
            self.local.timers.pop();
            self.run_send_queue(qpn);
        }
        let cm = self.cm_run_timers();
        self.local.listeners.offer_backlog();
        let backlog = self.local.listeners.has_backlog().then_some(now + BACKLOG_NANOSECONDS);
        let retransmission = self.local.timers.peek().map(|first| first.0.0);
        [retransmission, backlog, cm, self.run_lease(now)].into_iter().flatten().min()
    }

    /// Closes our inbox if its time is up, and otherwise says when that is. Taking the lock has emptied it.
    fn run_lease(&mut self, now: u64) -> Option<u64> {
        let inbox = self.kernel.inbox().filter(|inbox| inbox.is_open())?;
        if *self.local.lease_end.get_or_insert(now + LEASE_NANOSECONDS) <= now {
            inbox.close();
            self.local.lease_end = None;
        }
        self.local.lease_end
    }

    /// Clears away every process that has ended.
    pub fn release_the_dead(&mut self) {
        for seat in 0..self.fabric.processes.len() {
            let id = self.fabric.processes[seat].id;
            if id != ProcessId::NONE && id != self.me && self.kernel.shared.pid_of(id).is_none() {
                self.release_process(seat);
            }
        }
    }

    /// Does for a dead process what Linux does when its descriptors close.
    fn release_process(&mut self, seat: usize) {
        let id = self.fabric.processes[seat].id;
        if self.fabric.processes[seat].active {
            self.cm_release(id);
        }
        let fabric = &mut *self.fabric;
        if fabric.processes[seat].active {
            fabric.memberships.remove_all(id);
            fabric.qps.remove_all(id);
            fabric.srqs.remove_all(id);
            fabric.cqs.remove_all(id);
            fabric.keys.remove_all(id);
            fabric.pds.remove_all(id);
            for share in fabric.shares.owned_by(id) {
                fabric.release_share(share);
            }
        }
        let process = &mut fabric.processes[seat];
        (process.active, process.notice_count, process.id) = (false, 0, ProcessId::NONE);
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.deliver_notices();
        self.kernel.shared.unlock();
        pthread_setcancelstate(self.cancel_state, &mut 0);
    }
}
