//! One process's part of the emulated machine: its place on the fabric, its descriptors, and the
//! thread that serves its timers and interrupts.

use std::cell::RefCell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use super::host::Local;
use super::memory::Route;
use super::{Machine, ProcessMemory, checkers, descriptors, spawn, threads};
use crate::fabric::daemon::{self, ADDRESS_VARIABLE, Address, Lifetime, Link, Listener};
use crate::fabric::inbox::Inbox;
use crate::fabric::{MAX_PROCESSES, Settings, Shared, Slot, State};
use crate::{Errno, Result, hold, report};

/// The variable that, set to 1, leaves the device idle until the program asks it to complete WQEs.
pub const NULL_NIC_VARIABLE: &str = "FERROCE_NULL_NIC";

static CURRENT: OnceLock<Option<&'static Kernel>> = OnceLock::new();
/// The fabric that the environment named at the start, for a program that then clears its environment.
static INHERITED_ADDRESS: OnceLock<Option<String>> = OnceLock::new();

/// The emulated kernel of this process. It lasts as long as the process does.
pub struct Kernel {
    pub(super) shared: Shared,
    pub(super) address: Option<Address>,
    pub(super) local: Mutex<Local>,
    /// Our slot, for use without the lock.
    pub(super) slot: AtomicUsize,
    /// Our slot, once its inbox has been cleared. Until then it is `MAX_PROCESSES`, which has no inbox.
    pub(super) inbox: AtomicUsize,
    /// An open device has to see each post to an SRQ.
    pub(super) has_srq_doorbells: AtomicBool,
    /// A copy of the fabric's setting, which a poll can read without the lock.
    pub(super) reads_ahead: AtomicBool,
    /// This process has opened a device of a strict fabric.
    pub(super) is_strict: AtomicBool,
    /// The strict card holds requests back until the program waits for them.
    pub(super) holds_requests: AtomicBool,
    /// The device runs only when the program asks.
    pub null_nic: bool,
}

impl Kernel {
    fn new(shared: Shared, daemon: Option<(Address, Link)>) -> &'static Self {
        let (address, link) = daemon.unzip();
        Box::leak(Box::new(Self {
            shared,
            address,
            local: Mutex::new(Local { link, ..Local::default() }),
            slot: AtomicUsize::new(0),
            inbox: AtomicUsize::new(MAX_PROCESSES),
            has_srq_doorbells: AtomicBool::new(false),
            reads_ahead: AtomicBool::new(false),
            is_strict: AtomicBool::new(false),
            holds_requests: AtomicBool::new(false),
            null_nic: std::env::var_os(NULL_NIC_VARIABLE).is_some_and(|value| value == "1"),
        }))
    }

    /// Call this on the main thread, before the program runs.
    pub fn prepare_process() {
        checkers::detect();
        super::sysfs::cwd::detect();
        threads::follow_main_thread();
        INHERITED_ADDRESS.get_or_init(|| std::env::var(ADDRESS_VARIABLE).ok());
    }

    /// Makes a fabric that has no devices yet.
    pub fn create(settings: Settings) -> Result<&'static Self> {
        let kernel = Self::new(Shared::create()?, None);
        kernel.lock()?.fabric.settings = settings;
        Ok(kernel)
    }

    /// Joins the fabric in a file.
    ///
    /// # Safety
    /// The file must be from [`Self::fabric_file`], in another process.
    pub unsafe fn open(fabric: OwnedFd) -> Result<&'static Self> {
        // SAFETY: the caller vouches for the file.
        Ok(Self::new(unsafe { Shared::open(fabric) }?, None))
    }

    /// Joins the fabric of a daemon. A process can be on a given fabric only once.
    pub fn join(address: Address) -> Result<&'static Self> {
        let link = address.connect()?;
        // SAFETY: the file is from a fabric daemon of this user.
        Ok(Self::new(unsafe { Shared::open(link.fabric()?) }?, Some((address, link))))
    }

    /// The fabric's memory, to hand to its daemon.
    pub fn fabric_file(&self) -> BorrowedFd<'_> {
        self.shared.file()
    }

    /// Acts as the fabric daemon.
    pub fn serve(&'static self, listener: &Listener, lifetime: Lifetime) -> Result<()> {
        // The thread that answers clients must not wait for the fabric's lock, so another clears away the dead.
        let (disconnected, disconnections) = std::sync::mpsc::channel();
        spawn("ferroce-reaper", move || {
            for () in disconnections {
                let _ = self.lock().map(|mut machine| machine.release_the_dead());
            }
        })?;
        daemon::serve(self.fabric_file(), listener, lifetime, || _ = disconnected.send(()))
    }

    /// Makes this the kernel behind the interposed C library, unless there already is one.
    pub fn install(&'static self) {
        CURRENT.get_or_init(|| Some(self.follow_forks()));
    }

    /// The installed kernel, or else the one on the fabric that the environment names.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        *CURRENT.get_or_init(|| {
            let address =
                Address(std::env::var(ADDRESS_VARIABLE).ok().or_else(|| INHERITED_ADDRESS.get()?.clone())?);
            let kernel = Self::join(address).inspect_err(|&error| report(explain_refusal(error)));
            Some(kernel.ok()?.follow_forks())
        })
    }

    /// The kernel behind the interposed C library, if this process has used the fabric already.
    pub fn joined() -> Option<&'static Self> {
        *CURRENT.get()?
    }

    /// Locks the fabric. Nothing that may drop a [`descriptors::File`] may run until it is unlocked.
    pub fn lock(&'static self) -> Result<Machine> {
        let mut machine = self.lock_beside_copies()?;
        machine.await_copies();
        Ok(machine)
    }

    /// Locks the fabric to run a queue, which need not wait for other processes' copies.
    #[inline(always)]
    pub(super) fn lock_beside_copies(&'static self) -> Result<Machine> {
        Machine::enter(self).inspect_err(|&error| report(explain_refusal(error)))
    }

    pub(super) fn own_slot(&self) -> &Slot {
        self.shared.slot(self.slot.load(Relaxed))
    }

    /// Wakes every process that has interrupts waiting, since one that died with the lock may not have.
    pub(super) fn repeat_wakeups(&self, fabric: &State) {
        for process in fabric.processes.iter().filter(|process| process.interrupt_count > 0) {
            self.shared.slot(process.id.slot()).wake();
        }
    }

    pub(super) fn inbox(&self) -> Option<&Inbox> {
        // Acquire: it has been cleared.
        self.shared.inbox(self.inbox.load(Acquire))
    }

    /// Call this when a thread is busy polling. For a while, peers then leave CQEs for [`Self::collect_cqes`].
    pub fn expect_polls(&self) {
        // A strict card writes each CQE itself, while the program polls.
        if !self.null_nic && !self.is_strict() && self.inbox().is_some_and(Inbox::open) {
            self.own_slot().wake();
        }
    }

    /// Stores in their rings the CQEs that peers have left for this process.
    #[inline]
    pub fn collect_cqes(&self) {
        if let Some(inbox) = self.inbox() {
            // SAFETY: an inbox holds only entries of this process's CQs, and is emptied before a CQ is destroyed. No system
            // call is made, so the route is to no process.
            inbox.empty(|queued| unsafe {
                let _unchecked = checkers::Unchecked::begin();
                let _ = queued.cqe.write(
                    &ProcessMemory::own_rings(Route::Process(0)),
                    queued.address,
                    queued.size,
                );
            });
        }
    }

    fn follow_forks(&'static self) -> &'static Self {
        type Held = (MutexGuard<'static, Local>, descriptors::LockedTable);
        thread_local!(static HELD: RefCell<Option<Held>> = const { RefCell::new(None) });
        extern "C" fn before() {
            if let Some(Some(kernel)) = CURRENT.get() {
                HELD.set(Some((hold(&kernel.local), descriptors::lock_for_fork())));
            }
        }
        extern "C" fn in_parent() {
            HELD.take();
        }
        extern "C" fn in_child() {
            if let Some((mut local, mut descriptors)) = HELD.take() {
                *local = Local::default();
                descriptors.inherit();
                Kernel::joined().inspect(|kernel| kernel.inbox.store(MAX_PROCESSES, Relaxed));
            }
        }
        // SAFETY: the handlers live as long as the process.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        self
    }

    /// The device thread. It sleeps until a peer has an interrupt for us, or a timer is due.
    pub(super) fn run_device_thread(&'static self) {
        let slot = self.own_slot();
        slot.liveness.hold();
        if self.is_strict() {
            // Linux would add up to 50 µs to each delay.
            let _ = rustix::thread::set_current_timer_slack(Some(std::num::NonZeroU64::MIN));
        }
        loop {
            let seen = slot.wakeups.load(SeqCst);
            let Ok(mut machine) = self.lock() else { return };
            let due = machine.run_timers();
            drop(machine);
            slot.sleep(seen, due.map(|due| Duration::from_nanos(due.saturating_sub(crate::now()))));
        }
    }
}

/// Why a process could not get on a fabric, in words.
pub fn explain_refusal(error: Errno) -> String {
    let reason = match error {
        Errno::CONNREFUSED => "the `ferroce run` that made it has ended, or shares neither a network namespace nor its socket's folder with this process".into(),
        Errno::ACCESS | Errno::CONNRESET | Errno::PIPE => {
            "it belongs to another user, or has just ended".into()
        }
        Errno::PROTO => "another build of ferroce made it".into(),
        Errno::USERS => format!("it already has {MAX_PROCESSES} processes, which is the limit"),
        other => other.to_string(),
    };
    format!("cannot join the fabric: {reason}")
}
