//! What the benchmark and the differential tests may ask about the device.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::fabric::{Ring, WorkQueue};
use crate::{Errno, Kernel, Result};

/// A ring, and how far the device has got in it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RingLayout {
    pub address: u64,
    pub entries: u32,
    pub entry_bytes: u32,
    /// The doorbell record, or 0.
    pub record: u64,
    /// The device's view of the page that has the ring's doorbell, or 0.
    pub doorbell: u64,
    /// The counter of the entry that the device takes or writes next.
    pub next: u32,
    /// The number of its QP, SRQ or CQ.
    pub number: u32,
}

/// Where everything of one QP is.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Layout {
    /// Its send queue.
    pub send: RingLayout,
    /// Its receive queue or SRQ.
    pub receive: RingLayout,
    /// The CQs of those two.
    pub completions: [RingLayout; 2],
    /// hns: the extended SGEs.
    pub extended_sges: RingLayout,
    /// hns: an SRQ's queue of indexes.
    pub srq_indexes: RingLayout,
    /// The device's view of the page that takes whole WQEs, if that is not the doorbell's.
    pub push_page: u64,
}

impl RingLayout {
    /// A ring that has no record and no doorbell.
    pub fn bare(ring: Ring) -> Self {
        Self { address: ring.address, entries: ring.entries, entry_bytes: ring.stride, ..Self::default() }
    }

    fn of(queue: &WorkQueue, number: u32) -> Self {
        Self {
            record: queue.record,
            doorbell: queue.doorbell,
            next: queue.cursor.taken,
            number,
            ..Self::bare(queue.ring)
        }
    }

    /// The addresses of the whole ring.
    pub fn range(&self) -> std::ops::Range<usize> {
        self.address as usize..self.address as usize + self.entries as usize * self.entry_bytes as usize
    }
}

impl Kernel {
    /// Describes a QP of this process.
    pub fn layout(&'static self, qpn: u32) -> Result<Layout> {
        let machine = self.lock()?;
        let qpn = machine.fabric.qp_named(qpn);
        let qp = machine.fabric.qps.get(qpn).ok_or(Errno::NOENT)?;
        let srq = machine.fabric.srqs.get(qp.srq);
        let completions = [qp.send_cq, qp.receive_cq].map(|number| {
            machine.fabric.cqs.get(number).map_or_else(RingLayout::default, |cq| RingLayout {
                record: cq.record,
                doorbell: cq.doorbell,
                next: cq.produced,
                number,
                ..RingLayout::bare(cq.ring)
            })
        });
        let receive = srq.map_or(RingLayout::of(&qp.receive, qpn), |srq| RingLayout::of(&srq.queue, qp.srq));
        let mut layout =
            Layout { send: RingLayout::of(&qp.send, qpn), receive, completions, ..Layout::default() };
        machine.fabric.device(qp.device).model().complete_layout(qp, srq, &mut layout);
        Ok(layout)
    }

    /// Makes the numbers and keys of new objects independent of those that are gone.
    pub fn rewind_numbers(&'static self) -> Result<()> {
        let mut machine = self.lock()?;
        let fabric = &mut *machine.fabric;
        fabric.qps.rewind();
        fabric.cqs.rewind();
        fabric.srqs.rewind();
        fabric.pds.rewind();
        fabric.keys.rewind();
        fabric.xrc_domains.rewind();
        fabric.key_tag = 0;
        Ok(())
    }

    /// The bytes that Linux would have pinned for this process.
    pub fn pinned_bytes(&'static self) -> Result<u64> {
        Ok(self.lock()?.local.pinned.load(Relaxed))
    }
}

/// A `write` command that is answered even where the kernel withholds it, for a provider too new for that kernel.
pub static LENT_COMMAND: AtomicU32 = AtomicU32::new(u32::MAX);

/// The number of a system call that does not exist, and that only a tracer sees.
pub const MARKER_CALL: libc::c_long = 0x3fff;
/// While this is set, every interposed call lies between markers.
pub static MARKING: AtomicBool = AtomicBool::new(false);

/// Lets a tracer count the system calls that a real kernel would get.
#[derive(Clone, Copy)]
pub enum Marker {
    /// What is counted starts.
    Start,
    /// It ends.
    End,
    /// The emulator looks at a call. The system calls up to the next marker are its own.
    Enter,
    /// It has answered in the kernel's place.
    Answered,
    /// It passes the call on.
    Passed,
}

impl Marker {
    /// Shows the marker to the tracer.
    pub fn emit(self) {
        // SAFETY: no system call has this number.
        unsafe { libc::syscall(MARKER_CALL, self as usize) };
    }

    /// Runs the emulator's part of an interposed call, between markers if they are wanted.
    #[inline]
    pub fn around<T>(emulate: impl FnOnce() -> Option<T>) -> Option<T> {
        let mark = |marker: Self| MARKING.load(Relaxed).then(|| marker.emit());
        mark(Self::Enter);
        let answer = emulate();
        mark(if answer.is_some() { Self::Answered } else { Self::Passed });
        answer
    }
}
