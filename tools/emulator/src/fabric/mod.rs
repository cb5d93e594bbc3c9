//! What the processes of one fabric share: devices, queues and keys, as plain data under one lock.
//!
//! All of it is valid when zero, so an untouched page costs nothing. A process can be killed between
//! any two stores, so there are no linked structures, and a record is filled before it gets an owner.

mod address;
pub mod cm;
mod counters;
pub mod daemon;
mod footprint;
pub(crate) mod inbox;
mod journal;
mod liveness;
mod lock;
pub mod network;
mod ports;
mod records;
mod shared;
pub mod strict;
mod table;

pub use counters::Counter;
pub(crate) use counters::CounterShard;
pub use footprint::{CACHE_LINE_BYTES, Extent, Footprint};
pub use inbox::QueuedCqe;
pub use journal::Cqe;
pub(crate) use journal::{CqeJournal, QueueKind};
pub use ports::*;
pub use records::*;
pub(crate) use shared::{Locked, Shared, Slot};
pub use shared::{MAX_PROCESSES, ProcessId};
pub use table::Table;
use zerocopy::FromZeros;

/// How many QPs, CQs and SRQs a fabric holds, of each.
pub const MAX_QUEUES: usize = 1 << 18;
/// How many memory regions and windows a fabric holds.
pub const MAX_KEYS: usize = 1 << 20;
const MAX_INTERRUPTS: usize = 1 << 15;

/// The release of Linux whose answers the emulator gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Linux {
    V5_10 = 0,
    V6_1,
    #[default]
    V6_12,
}

impl Linux {
    /// What a command line may call them.
    pub const NAMES: [&str; 3] = ["5.10", "6.1", "6.12"];

    /// The release with one of [`Self::NAMES`].
    pub fn named(name: impl AsRef<str>) -> Self {
        match name.as_ref() {
            "5.10" => Self::V5_10,
            "6.1" => Self::V6_1,
            _ => Self::V6_12,
        }
    }
}

/// What is chosen when a fabric is created.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
pub struct Settings {
    /// The kernel to answer as.
    pub linux: Linux,
    /// The bytes that one process may pin.
    pub memlock: u64,
    /// The CPU's cache line, from which drivers choose the size of a CQE.
    pub cache_line: u32,
    /// The NIC looks at its rings whenever a CQ is polled, and runs what is its own without a doorbell.
    pub read_ahead: bool,
    /// hip09's firmware offers direct WQEs. The stock provider's copy of one ends only on aarch64.
    pub direct_wqe: bool,
    /// The cards take their time, and report mistakes of programs.
    pub strict: bool,
    /// Chooses the delays of strict cards.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            linux: Linux::default(),
            memlock: u64::MAX,
            cache_line: 64,
            read_ahead: false,
            direct_wqe: cfg!(target_arch = "aarch64"),
            strict: false,
            seed: 1,
        }
    }
}

/// What a [`Interrupt`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Subject {
    /// A completion event of a CQ. The next four are asynchronous events.
    Completion = 0,
    Cq,
    Qp,
    Srq,
    Device,
    /// An rdma_cm event, by the number of its record.
    CmEvent,
    /// An rdma_cm id has a new deadline.
    CmTimer,
}

/// `enum ib_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Event {
    CqError = 0,
    QpFatal,
    QpRequestError,
    QpAccessError,
    CommunicationEstablished,
    SendQueueDrained,
    PathMigrated,
    PathMigrationError,
    DeviceFatal,
    PortActive,
    PortError,
    LidChange,
    PkeyChange,
    SmChange,
    SrqError,
    SrqLimitReached,
    LastWqeReached,
    ClientReregister,
    GidChange,
}

/// An interrupt, on its way to the process that has the descriptor for it.
#[derive(Clone, Copy, Debug, FromZeros)]
#[allow(missing_docs)]
pub struct Interrupt {
    pub subject: Subject,
    pub event: Event,
    /// For an event of a port, its number.
    pub port: u8,
    /// The number of the queue, or the index of the device.
    pub number: u32,
}

impl Interrupt {
    /// An event of a queue.
    pub fn new(subject: Subject, number: u32, event: Event) -> Self {
        Self { subject, event, port: 0, number }
    }
}

/// A process on the fabric.
#[derive(FromZeros)]
pub struct Process {
    /// The process in this slot. It stays after the process dies, until its records are released.
    pub id: ProcessId,
    /// It has opened a device, so it may own records and it serves its interrupts.
    pub active: bool,
    /// The CPU, plus one, from which a peer last wrote to this process. It is 0 once this process has yielded that CPU.
    pub(crate) written_from: u32,
    /// When it began to wait for a peer to flush before tearing a QP down, on the clock of [`crate::now`], or 0.
    pub(crate) tearing_down_since: u64,
    pub(crate) journal: CqeJournal,
    /// Its latest transfer, which is still running if the process holds a copy lock.
    pub(crate) transfer: Footprint,
    pub(crate) interrupt_count: u32,
    pub(crate) strict: strict::StrictProcess,
    pub(crate) interrupts: [Interrupt; MAX_INTERRUPTS],
}

/// The whole fabric.
#[derive(FromZeros)]
#[allow(missing_docs)]
pub struct State {
    pub settings: Settings,
    pub devices: [Device; MAX_DEVICES],
    pub network: network::Network,
    pub cm: cm::Manager,
    pub findings: strict::Findings,
    /// Changes with each memory key, so that a stale key does not name a new region.
    pub(crate) key_tag: u8,
    /// For each device and kind of object with an advertised limit, no fewer than there are.
    pub object_counts: [[u32; 5]; MAX_DEVICES],
    pub contexts: Table<UserContext, MAX_QUEUES>,
    pub pds: Table<Pd, MAX_KEYS>,
    pub qps: Table<Qp, MAX_QUEUES>,
    pub cqs: Table<Cq, MAX_QUEUES>,
    pub srqs: Table<Srq, MAX_QUEUES>,
    pub keys: Table<Key, MAX_KEYS>,
    pub xrc_domains: Table<XrcDomain, MAX_QUEUES>,
    pub shares: Table<Share, MAX_QUEUES>,
    pub memberships: Table<Membership, MAX_QUEUES>,
    pub processes: [Process; MAX_PROCESSES],
}
