//! Runs the card when a call into the provider returns, since a store to an emulated BAR page wakes nobody.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use super::host::this_cpu;
use super::strict::Postings;
use super::{Kernel, Machine, trace};
use crate::Result;
use crate::device::{Doorbells, Posted};
use crate::fabric::Subject;

/// The queue that a call into the provider was about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Touched {
    /// The send queue of the QP with this number.
    Send(u32),
    /// The receive queue of the QP with this number.
    Receive(u32),
    /// The SRQ with this `user_handle`.
    SharedReceive(u64),
    /// The CQ with this `user_handle`, which the call armed.
    Arm(u64),
}

/// Calls into the provider: in the high half those that have begun, in the low half those that have not ended.
static CALLS: AtomicU64 = AtomicU64::new(0);
static EVER_OVERLAPPED: AtomicBool = AtomicBool::new(false);
const ONE_CALL: u64 = 1 << 32 | 1;

/// Spans one call into the provider, and tells whether another thread was in one at the same time.
///
/// A real NIC sees every store to a register. The emulator looks afterwards, and sees the last. So a doorbell that is
/// not there counts as missing only if no calls overlapped.
pub struct ProviderCall {
    calls_before: u64,
    /// See [`Doorbells::argument`].
    pub argument: u32,
}

impl ProviderCall {
    /// Call this just before the provider.
    pub fn begin() -> Self {
        Self { calls_before: CALLS.fetch_add(ONE_CALL, SeqCst), argument: 0 }
    }

    fn was_overlapped(&self) -> bool {
        let before = self.calls_before;
        let overlapped = before as u32 != 0 || CALLS.load(SeqCst) != before.wrapping_add(ONE_CALL);
        if overlapped {
            EVER_OVERLAPPED.store(true, Relaxed);
        }
        overlapped
    }
}

impl Drop for ProviderCall {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

/// This process's BAR pages, after a call or without one. Only the engine may be given it.
pub(super) struct BarPages<'a>(Option<&'a ProviderCall>);

pub(super) const UNPROMPTED: &BarPages = &BarPages(None);

impl Doorbells for BarPages<'_> {
    fn registers(&self, address: u64, words: usize) -> &[AtomicU64] {
        // SAFETY: the engine asks only for the doorbells of this process's queues, which keep their pages.
        unsafe { std::slice::from_raw_parts(address as *const AtomicU64, words) }
    }

    fn may_be_overwritten(&self) -> bool {
        self.0.is_none_or(ProviderCall::was_overlapped)
    }

    fn may_be_mixed(&self) -> bool {
        self.may_be_overwritten() || EVER_OVERLAPPED.load(Relaxed)
    }

    fn is_unprompted(&self) -> bool {
        self.0.is_none()
    }

    fn argument(&self) -> u32 {
        self.0.map_or(0, |call| call.argument)
    }
}

impl Machine {
    #[inline(always)]
    pub(super) fn doorbell(&mut self, posted: Posted, doorbells: &BarPages, postings: Option<&Postings>) {
        match self.host.local.strict {
            None => self.engine().doorbell(posted, doorbells),
            Some(_) => self.strict_doorbell(posted, doorbells, postings),
        }
    }
}

impl Kernel {
    /// Runs the card after a call into the provider. Only a strict card needs the `postings`.
    pub fn after_call(&'static self, touched: Touched, call: &ProviderCall, postings: Option<&Postings>) {
        trace::tell(|observer| observer.returned(touched));
        let needs_no_doorbell = match touched {
            Touched::Receive(_) => true,
            Touched::SharedReceive(_) => !self.has_srq_doorbells.load(Relaxed),
            Touched::Send(_) | Touched::Arm(_) => false,
        };
        if needs_no_doorbell && !self.is_strict() {
            // Either we see that the QP has failed, or whoever fails it sees our receive.
            fence(SeqCst);
            if !self.own_slot().has_failed_qp.load(SeqCst) {
                return;
            }
        }
        let Ok(mut machine) = self.lock_beside_copies() else { return };
        let Some(posted) = machine.queue_of(touched) else { return };
        machine.doorbell(posted, &BarPages(Some(call)), postings);
        // A peer that wrote from this CPU may be spinning on its memory for our answer, as `ib_write_lat`
        // does. It cannot see the answer while we run, and we may be about to spin too.
        let written_from = &mut machine.fabric.processes[machine.me.slot()].written_from;
        if matches!(touched, Touched::Send(_)) && *written_from == this_cpu() {
            *written_from = 0;
            drop(machine);
            rustix::thread::sched_yield();
        }
    }

    /// Lets a card that [reads ahead](crate::fabric::Settings::read_ahead) do so.
    #[inline]
    pub fn read_ahead(&'static self) {
        if self.reads_ahead.load(Relaxed) {
            let _ = self.run_sends();
        }
    }

    fn run_sends(&'static self) -> Result<()> {
        let mut machine = self.lock()?;
        for qpn in machine.fabric.qps.owned_by(machine.me) {
            machine.doorbell(Posted::Send(qpn), UNPROMPTED, None);
        }
        Ok(())
    }

    /// Runs every queue of this process as if all its doorbells had been rung.
    pub fn run_all(&'static self) -> Result<()> {
        let mut machine = self.lock()?;
        let (fabric, me) = (&machine.fabric, machine.me);
        let mut all = Vec::from_iter(fabric.cqs.owned_by(me).into_iter().map(Posted::Arm));
        all.extend(fabric.srqs.owned_by(me).into_iter().map(Posted::SharedReceive));
        all.extend(
            fabric.qps.owned_by(me).into_iter().flat_map(|qpn| [Posted::Receive(qpn), Posted::Send(qpn)]),
        );
        all.into_iter().for_each(|posted| machine.doorbell(posted, UNPROMPTED, None));
        Ok(())
    }

    /// For the null NIC: see [`crate::device::Engine::discard_sends`].
    pub fn complete_sends(&'static self, qpn: u32) -> Result<u64> {
        self.lock()?.engine().discard_sends(qpn, UNPROMPTED)
    }

    /// For the null NIC: see [`crate::device::Engine::discard_receives`].
    pub fn complete_receives(&'static self, qpn: u32, length: u32) -> Result<u64> {
        self.lock()?.engine().discard_receives(qpn, length, UNPROMPTED)
    }
}

impl Machine {
    /// The card's name for a queue of this process.
    #[inline(always)]
    pub(super) fn queue_of(&self, touched: Touched) -> Option<Posted> {
        let listeners = &self.host.local.listeners;
        match touched {
            Touched::Send(qpn) => Some(Posted::Send(qpn)),
            Touched::Receive(qpn) => Some(Posted::Receive(qpn)),
            Touched::SharedReceive(handle) => {
                listeners.number(Subject::Srq, handle).map(Posted::SharedReceive)
            }
            Touched::Arm(handle) => listeners.number(Subject::Cq, handle).map(Posted::Arm),
        }
    }
}
