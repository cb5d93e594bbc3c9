//! What a NIC keeps of each queue and key. Addresses are in the owner's address space.

use ferroce_kernel_abi::uverbs::{self as abi, ib_uverbs_qp_cap, ib_uverbs_query_qp_resp};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Path;

/// A packet sequence number has 24 bits.
pub const PSN_MASK: u32 = 0xff_ffff;

/// The model-specific part of a queue's context.
#[derive(Clone, Copy, FromZeros)]
pub struct NicContext([u8; 64]);

impl NicContext {
    /// What [`Self::set`] stored, or zeros.
    pub fn get<T: FromBytes>(&self) -> T {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        T::read_from_prefix(&self.0).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
    }

    /// Stores the model's own structure.
    pub fn set<T: IntoBytes + Immutable>(&mut self, value: T) {
        self.0[..size_of::<T>()].copy_from_slice(value.as_bytes());
    }
}

/// A ring buffer, indexed by a counter that wraps.
#[derive(Clone, Copy, Debug, FromZeros)]
#[allow(missing_docs)]
pub struct Ring {
    pub address: u64,
    /// A power of two, or 0 if the queue does not exist.
    pub entries: u32,
    pub stride: u32,
}

impl Ring {
    /// The size of the whole ring.
    pub fn bytes(&self) -> u64 {
        u64::from(self.entries) * u64::from(self.stride)
    }

    /// The address of the entry that a counter stands at.
    pub fn entry(&self, counter: u32) -> u64 {
        self.address + u64::from(counter & self.entries.wrapping_sub(1)) * u64::from(self.stride)
    }

    /// Whether a counter is on an odd lap.
    pub fn odd_lap(&self, counter: u32) -> bool {
        counter & self.entries != 0
    }
}

/// How far the device has got in a work queue.
#[derive(Clone, Copy, Debug, FromZeros)]
pub struct Cursor {
    /// The consumer index: the entries consumed since the queue was reset.
    pub consumer: u32,
    /// In a queue that is a linked list, the entry to consume next.
    pub link: u32,
}

/// A send queue, a receive queue, or the queue of an SRQ. One process mostly runs it, so it has a cache line to itself.
#[derive(Clone, Copy, FromZeros)]
#[repr(align(64))]
#[allow(missing_docs)]
pub struct WorkQueue {
    pub ring: Ring,
    /// The doorbell record, or 0.
    pub record: u64,
    /// The device's view of the page that has this queue's doorbell, or 0.
    pub doorbell: u64,
    /// The producer index that the last doorbell announced, in the units of [`Cursor::consumer`].
    pub producer: u32,
    pub cursor: Cursor,
    /// The sequence number of the next packet.
    pub psn: u32,
    /// The last send that the device finished gave no CQE.
    pub last_was_unsignaled: bool,
}

/// The transport of a QP.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Transport {
    Rc = 0,
    Uc,
    Ud,
    XrcSend,
    XrcReceive,
}

impl Transport {
    /// Whether the responder acknowledges requests.
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }
}

/// `enum ib_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum QpState {
    Reset = 0,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Drained,
    SendError,
    Error,
}

/// The retransmissions of the request at the head of a send queue.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Retries {
    /// When to try again, on the clock of [`crate::now`], or 0.
    pub due: u64,
    pub unanswered: u8,
    pub not_ready: u8,
}

/// A queue pair. A number of 0 stands for no CQ, SRQ or domain.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Qp {
    pub device: u8,
    pub transport: Transport,
    pub state: QpState,
    /// The state that the last command set. The kernel does not see the device's own transitions.
    pub commanded: QpState,
    pub pd: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: u32,
    pub xrc_domain: u32,
    /// For an XRC receive QP, the number of its [`Share`]s.
    pub shares: u32,
    /// `IB_UVERBS_QP_CREATE_*`.
    pub create_flags: u32,
    pub capacity: ib_uverbs_qp_cap,
    /// The attributes, except the PSNs, which are in `send` and `receive`.
    pub attributes: ib_uverbs_query_qp_resp,
    pub path: Path,
    /// When it last left RESET. That tells it apart from any earlier QP with the same number.
    pub started: u64,
    /// A packet has arrived since the QP was last reset.
    pub established: bool,
    pub retries: Retries,
    pub send: WorkQueue,
    pub receive: WorkQueue,
    pub nic: NicContext,
}

impl super::State {
    /// The number by which programs know a QP.
    pub fn public_qpn(&self, number: u32) -> u32 {
        let target = self.qps.get(number).filter(|qp| qp.transport == Transport::XrcReceive);
        number | target.map_or(0, |qp| self.device(qp.device).model.xrc_target_mark)
    }

    /// The owner of a QP; or for an XRC receive QP, which the fabric owns, a process that holds it.
    pub fn holder_of_qp(&self, number: u32) -> Option<super::ProcessId> {
        let owner = self.qps.owner(number).filter(|&owner| owner != super::ProcessId::FABRIC);
        owner.or_else(|| {
            self.shares.owner(*self.shares.select(|share| share.is_qp && share.number == number).first()?)
        })
    }

    /// The number of the record that a program's QP number stands for.
    #[inline]
    pub fn qp_named(&self, qpn: u32) -> u32 {
        let number = qpn % super::MAX_QUEUES as u32;
        if self.public_qpn(number) == qpn { number } else { qpn }
    }
}

/// Which completions raise a CQ's next event.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Armed {
    No = 0,
    Solicited,
    Any,
}

/// A completion queue.
#[derive(Clone, Copy, FromZeros)]
#[repr(align(64))]
#[allow(missing_docs)]
pub struct Cq {
    pub device: u8,
    pub ring: Ring,
    pub record: u64,
    /// The device's view of the page that has this queue's doorbell.
    pub doorbell: u64,
    /// `IB_UVERBS_CQ_FLAGS_*`.
    pub flags: u32,
    pub produced: u32,
    /// The consumer's counter when the device last read it.
    pub consumed: u32,
    /// The value of `produced` just after the last solicited completion.
    pub solicited: u32,
    /// `produced`, at the last completion event.
    pub notified: u32,
    pub armed: Armed,
    /// Completion events raised so far.
    pub events: u32,
    pub overrun: bool,
    pub nic: NicContext,
}

/// A shared receive queue.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Srq {
    pub device: u8,
    pub pd: u32,
    /// An XRC SRQ has a domain and a CQ. In others they are 0.
    pub xrc_domain: u32,
    pub cq: u32,
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
    pub queue: WorkQueue,
    pub nic: NicContext,
}

/// An open `/dev/infiniband/uverbsN`.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct UserContext {
    pub device: u8,
}

/// A protection domain.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Pd {
    pub device: u8,
}

/// `enum ib_access_flags`.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
pub struct Access(u32);

bitflags::bitflags! {
    impl Access: u32 {
        /// The NIC may write it for local requests.
        const LOCAL_WRITE = abi::IB_UVERBS_ACCESS_LOCAL_WRITE;
        /// Peers may write it.
        const REMOTE_WRITE = abi::IB_UVERBS_ACCESS_REMOTE_WRITE;
        /// Peers may read it.
        const REMOTE_READ = abi::IB_UVERBS_ACCESS_REMOTE_READ;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = abi::IB_UVERBS_ACCESS_REMOTE_ATOMIC;
        /// Windows may be bound to it.
        const BIND = abi::IB_UVERBS_ACCESS_MW_BIND;
        /// Its addresses start at 0.
        const ZERO_BASED = abi::IB_UVERBS_ACCESS_ZERO_BASED;
        /// It is not pinned.
        const ON_DEMAND = abi::IB_UVERBS_ACCESS_ON_DEMAND;
        /// It is all huge pages.
        const HUGE_PAGES = abi::IB_UVERBS_ACCESS_HUGETLB;
        /// Peers may flush it to global visibility.
        const FLUSH_GLOBAL = abi::IB_UVERBS_ACCESS_FLUSH_GLOBAL;
        /// Peers may flush it to persistence.
        const FLUSH_PERSISTENT = abi::IB_UVERBS_ACCESS_FLUSH_PERSISTENT;
        /// Hints, such as relaxed ordering, that a driver may ignore.
        const OPTIONAL = abi::IB_UVERBS_ACCESS_OPTIONAL_RANGE;
    }
}

impl Access {
    /// `ib_access_writable`.
    pub fn needs_writable_pages(self) -> bool {
        self.intersects(Self::LOCAL_WRITE | Self::REMOTE_WRITE | Self::REMOTE_ATOMIC | Self::BIND)
    }
}

/// What a memory key stands for.
#[derive(Clone, Copy, Debug, PartialEq, FromZeros)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum KeyKind {
    Region = 0,
    DeviceMemory,
    DmaBuffer,
    WindowType1,
    WindowType2,
}

/// A memory region or window. Its key is its number, above its tag.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Key {
    pub kind: KeyKind,
    pub tag: u8,
    pub pd: u32,
    pub access: Access,
    /// Its pages were pinned writable.
    pub pinned_for_writing: bool,
    /// The address by which requests name the first byte.
    pub start: u64,
    pub length: u64,
    /// Where the first byte is: in the owner's memory, or for a window in its region.
    pub target: u64,
    /// The key of the region that a window is bound to, or 0.
    pub region: u32,
    /// The QP that a type 2 window is bound through.
    pub qpn: u32,
    pub locked: super::strict::LockedPages,
    /// The addresses from the first to the last of its locked pages that have been unmapped or replaced.
    pub lost: [u64; 2],
}

impl Key {
    /// The lkey and rkey of the record with this number.
    pub fn value(&self, number: u32) -> u32 {
        number << 8 | u32::from(self.tag)
    }

    /// Translates an iova to an address like `target`, if the key covers all `length` bytes from it.
    pub fn translate(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.checked_sub(self.start)?;
        (offset.checked_add(length)? <= self.length).then(|| self.target.wrapping_add(offset))
    }

    /// Whether it is a memory window.
    pub fn is_window(&self) -> bool {
        matches!(self.kind, KeyKind::WindowType1 | KeyKind::WindowType2)
    }
}

/// An XRC domain. It belongs to the fabric, and lasts while it has [`Share`]s.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct XrcDomain {
    pub device: u8,
    /// The device and inode of the file that names it, or zeros.
    pub file: [u64; 2],
    pub shares: u32,
}

/// One process's reference to an XRC domain, or to an XRC receive QP.
#[derive(Clone, Copy, FromZeros)]
#[allow(missing_docs)]
pub struct Share {
    pub is_qp: bool,
    pub number: u32,
}

/// A QP's place in a multicast group.
#[derive(Clone, Copy, PartialEq, FromZeros)]
#[allow(missing_docs)]
pub struct Membership {
    pub group: [u8; 16],
    pub lid: u16,
    pub qpn: u32,
}

impl super::State {
    /// Drops a reference, and with the last one destroys the domain or QP.
    pub(crate) fn release_share(&mut self, share: u32) {
        let Share { is_qp, number } = self.shares[share];
        self.shares.remove(share);
        let holders = self.holders(is_qp, number);
        *holders = holders.saturating_sub(1);
        match (*holders, is_qp) {
            (0, true) => self.qps.remove(number),
            (0, false) => self.xrc_domains.remove(number),
            _ => {}
        }
    }

    pub(crate) fn holders(&mut self, is_qp: bool, number: u32) -> &mut u32 {
        if is_qp { &mut self.qps[number].shares } else { &mut self.xrc_domains[number].shares }
    }
}
