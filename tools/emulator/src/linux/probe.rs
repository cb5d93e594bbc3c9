//! What the benchmark and the differential tests may ask about the device.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

pub use crate::device::{Layout, RingLayout};
use crate::{Errno, Kernel, Result};

impl Kernel {
    /// Describes a QP of this process.
    pub fn layout(&'static self, qpn: u32) -> Result<Layout> {
        Layout::of(&self.lock()?.fabric, qpn).ok_or(Errno::NOENT)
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
        Ok(self.lock()?.pinned_bytes())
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
