//! The locked fabric, with what this process keeps beside it.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::process::{PTracer, Pid, set_ptracer};

use super::checkers::Unchecked;
use super::cm::ConnectionManager;
use super::host::ProcessHost;
use super::peers::own_memory_file;
use super::{Hotplug, Kernel, ProcessMemory};
use crate::device::{Engine, Host};
use crate::fabric::inbox::LEASE_NANOSECONDS;
use crate::fabric::network::TopologyEditor;
use crate::fabric::{Locked, ProcessId, Settings, State, Subject};
use crate::{Result, hold};

/// How often events are offered again to a descriptor that was full.
const BACKLOG_NANOSECONDS: u64 = 10_000_000;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: libc::c_int, old: &mut libc::c_int) -> libc::c_int;
}
const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;

/// Keeps `pthread_cancel` from ending a thread that holds the fabric's lock. It holds the state to restore.
struct NoCancellation(libc::c_int);

impl NoCancellation {
    fn new() -> Self {
        let mut before = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before);
        Self(before)
    }
}

impl Drop for NoCancellation {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}

/// The fabric, locked by this process.
pub struct Machine {
    // The fields are dropped in this order, so the fabric's lock goes before the process's own.
    pub(super) fabric: Locked,
    pub(super) host: ProcessHost,
    pub(super) me: ProcessId,
    _unchecked: Unchecked,
    _cancellation: NoCancellation,
}

impl Machine {
    /// Takes the lock. Other processes may still be copying without it.
    #[inline(always)]
    pub(super) fn enter(kernel: &'static Kernel) -> Result<Self> {
        let mut local = hold(&kernel.local);
        let (me, arriving) = match local.me {
            Some(me) => (me, false),
            None => (*local.me.insert(kernel.shared.take_slot()?), true),
        };
        let (_cancellation, _unchecked) = (NoCancellation::new(), Unchecked::begin());
        // SAFETY: `local` keeps this process's other threads out for as long as the guard lasts.
        let (fabric, abandoned) = unsafe { kernel.shared.lock(me) };
        let host = ProcessHost { kernel, me, local, beside_copies: true };
        let mut machine = Self { fabric, host, me, _unchecked, _cancellation };
        if arriving {
            kernel.slot.store(me.slot(), Relaxed);
        }
        if abandoned {
            machine.engine().recover();
            kernel.repeat_wakeups(&machine.fabric);
        }
        if arriving {
            machine.await_copies();
            machine.release_process(me.slot());
            machine.fabric.processes[me.slot()].id = me;
            kernel.shared.inbox(me.slot()).inspect(|inbox| inbox.clear());
            kernel.inbox.store(me.slot(), Release);
        }
        kernel.collect_cqes();
        machine.deliver_interrupts();
        Ok(machine)
    }

    /// The fabric's state.
    pub fn fabric(&self) -> &State {
        &self.fabric
    }

    /// The fabric's state, for a test that forges records.
    ///
    /// # Safety
    /// The records must go on meeting the terms of [`Engine::new`].
    pub unsafe fn fabric_mut(&mut self) -> &mut State {
        &mut self.fabric
    }

    /// The fabric's settings. A change counts for contexts that are opened afterwards.
    pub fn settings_mut(&mut self) -> &mut Settings {
        &mut self.fabric.settings
    }

    /// Adds devices, ports and addresses, with no event.
    pub fn topology(&mut self) -> TopologyEditor<'_> {
        TopologyEditor::of(&mut self.fabric)
    }

    /// Changes the network under running programs.
    pub fn hotplug(&mut self) -> Hotplug<'_> {
        Hotplug { fabric: &mut self.fabric, host: &mut self.host }
    }

    /// This process's memory, for addresses that the program gave.
    pub fn user_memory(&mut self) -> Result<ProcessMemory> {
        self.host.checked_memory(self.me)
    }

    /// The Linux id of a process of the fabric, if it lives and our PID namespace has it.
    pub fn pid_of(&self, process: ProcessId) -> Option<u32> {
        let pid = match process == self.me {
            true => rustix::process::getpid().as_raw_pid(),
            false => self.host.kernel.shared.pid_of(process)?,
        };
        (pid != 0).then_some(pid as u32)
    }

    /// What Linux would show as `VmPin`.
    pub fn pinned_bytes(&self) -> u64 {
        self.host.local.pinned.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn engine(&mut self) -> Engine<'_, ProcessHost> {
        // SAFETY: rings and keys come only from uverbs commands, for which the callers of `File::ioctl` and
        // `File::write` vouch.
        unsafe { Engine::new(&mut self.fabric, &mut self.host, self.me) }
    }

    pub(super) fn cm(&mut self) -> ConnectionManager<'_> {
        ConnectionManager { fabric: &mut self.fabric, host: &mut self.host }
    }

    /// See [`Host::await_copies`].
    pub(super) fn await_copies(&mut self) {
        self.host.await_copies(&self.fabric);
    }

    /// Prepares this process to own queues: peers can reach its memory, and its interrupts are served.
    pub(super) fn activate(&mut self) -> Result<()> {
        let (kernel, me) = (self.host.kernel, self.me);
        if self.fabric.processes[me.slot()].active {
            return Ok(());
        }
        if self.host.local.link.is_none() {
            // The fabric goes on without its daemon, among processes that can reach each other directly.
            self.host.local.link = kernel.address.as_ref().and_then(|address| address.connect().ok());
        }
        if let Some(link) = &self.host.local.link {
            if let Some(ancestor) = link.ancestor {
                // Without Yama this fails, and is not needed.
                let _ = set_ptracer(PTracer::ProcessID(ancestor));
            }
            if let Ok(memory) = own_memory_file() {
                let _ = link.offer_memory(me, memory.as_fd());
            }
        }
        self.become_strict();
        if !kernel.null_nic {
            let thread = super::spawn("ferroce-device", move || kernel.run_device_thread())?;
            kernel.own_slot().device_thread.store(thread.map_or(0, Pid::as_raw_pid), Release);
            self.host.local.peers.forget(me);
        }
        self.fabric.processes[me.slot()].active = true;
        Ok(())
    }

    #[inline(always)]
    fn deliver_interrupts(&mut self) {
        // A store would take the line from the cache of any peer that reads it.
        if self.fabric.processes[self.me.slot()].interrupt_count != 0 {
            self.deliver_waiting_interrupts();
        }
    }

    fn deliver_waiting_interrupts(&mut self) {
        let slot = self.me.slot();
        let count = std::mem::take(&mut self.fabric.processes[slot].interrupt_count) as usize;
        let (was_behind, mut new_deadline) = (self.host.local.listeners.has_backlog(), false);
        for index in 0..count {
            let interrupt = self.fabric.processes[slot].interrupts[index];
            match interrupt.subject {
                Subject::CmEvent | Subject::CmTimer => new_deadline |= self.cm().handle_interrupt(&interrupt),
                _ => self.host.local.listeners.deliver(&interrupt),
            }
        }
        if new_deadline || !was_behind && self.host.local.listeners.has_backlog() {
            self.host.kernel.own_slot().wake();
        }
    }

    /// Does what is due, and says when more will be.
    pub(super) fn run_timers(&mut self) -> Option<u64> {
        let now = crate::now();
        while let Some(qpn) = self.host.local.timers.pop_expired(now) {
            self.run_due_sends(qpn);
        }
        self.strictly(|card| card.report_receive_faults());
        let cm = self.cm().run_timers();
        self.host.local.listeners.offer_backlog();
        let backlog = self.host.local.listeners.has_backlog().then_some(now + BACKLOG_NANOSECONDS);
        let retransmission = self.host.local.timers.next_due();
        [retransmission, backlog, cm, self.run_lease(now)].into_iter().flatten().min()
    }

    /// Closes our inbox if its time is up, and otherwise says when that is. Taking the lock has emptied it.
    fn run_lease(&mut self, now: u64) -> Option<u64> {
        let inbox = self.host.kernel.inbox().filter(|inbox| inbox.is_open())?;
        if *self.host.local.lease_end.get_or_insert(now + LEASE_NANOSECONDS) <= now {
            inbox.close();
            self.host.local.lease_end = None;
        }
        self.host.local.lease_end
    }

    /// Clears away every process that has ended.
    pub(super) fn release_the_dead(&mut self) {
        for slot in 0..self.fabric.processes.len() {
            let id = self.fabric.processes[slot].id;
            if id != ProcessId::NONE && id != self.me && self.host.kernel.shared.pid_of(id).is_none() {
                self.release_process(slot);
            }
        }
    }

    /// Does for a dead process what Linux does when its descriptors close.
    fn release_process(&mut self, slot: usize) {
        let id = self.fabric.processes[slot].id;
        if self.fabric.processes[slot].active {
            self.cm().release_process(id);
        }
        let fabric = &mut *self.fabric;
        if fabric.processes[slot].active {
            fabric.memberships.remove_all(id);
            fabric.qps.remove_all(id);
            fabric.srqs.remove_all(id);
            fabric.cqs.remove_all(id);
            fabric.keys.remove_all(id);
            fabric.pds.remove_all(id);
            fabric.contexts.remove_all(id);
            for share in fabric.shares.owned_by(id) {
                fabric.release_share(share);
            }
        }
        let process = &mut fabric.processes[slot];
        process.tearing_down_since = 0;
        (process.active, process.interrupt_count, process.id) = (false, 0, ProcessId::NONE);
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.deliver_interrupts();
    }
}
