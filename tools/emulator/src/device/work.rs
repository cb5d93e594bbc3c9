//! Requests and completions, in the form that all models share.

use std::fmt;
use std::ops::Range;

use crate::fabric::{Access, Cursor, Path};
use crate::{Few, WqeBytes};

/// What the device cannot accept in a WQE or a doorbell.
#[derive(Clone, Debug)]
pub struct Malformed {
    /// The field, as the layouts of kernel-abi name it.
    pub field: &'static str,
    /// What is wrong with it.
    pub problem: String,
}

impl Malformed {
    /// A fault in `field`.
    pub fn new(field: &'static str, problem: impl ToString) -> Self {
        Self { field, problem: problem.to_string() }
    }

    /// Fails unless `field` has the value that it must have.
    #[inline(always)]
    pub fn expect<T: PartialEq + fmt::LowerHex>(
        field: &'static str,
        found: T,
        expected: T,
    ) -> Result<(), Self> {
        if found == expected { Ok(()) } else { Err(Self::unexpected(field, &found, &expected)) }
    }

    #[cold]
    fn unexpected(field: &'static str, found: &dyn fmt::LowerHex, expected: &dyn fmt::LowerHex) -> Self {
        Self::new(field, format!("is {found:#x}, not {expected:#x}"))
    }
}

impl fmt::Display for Malformed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.field, self.problem)
    }
}

/// A range under a memory key.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Sge {
    pub address: u64,
    pub length: u64,
    pub key: u32,
}

/// A part of a request's local data.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum DataSegment {
    Pointer(Sge),
    /// This range of [`Wqe::bytes`].
    Inline(Range<usize>),
}

/// A place in the responder's memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// What a message carries besides its data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ImmOrInvalidate {
    /// Nothing.
    None,
    /// Immediate data, as a number whose big-endian bytes are those on the wire.
    Immediate(u32),
    /// A key for the responder to invalidate.
    Invalidate(u32),
}

/// What an atomic does to eight bytes in the host's order.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

/// A new binding of a memory window. One of no length unbinds it.
#[derive(Clone, Copy, Debug)]
pub struct Bind {
    /// The window. Only its number counts, not its tag.
    pub window: u32,
    /// The low byte of the window's new key.
    pub tag: u8,
    /// The request is for a window of type 2.
    pub type2: bool,
    /// The window's rights.
    pub access: Access,
    /// The address by which requests will name its first byte.
    pub start: u64,
    /// What it covers.
    pub region: Sge,
}

/// What a request does.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Operation {
    Nop,
    Send(ImmOrInvalidate),
    Write(Remote, ImmOrInvalidate),
    Read(Remote),
    Atomic(Remote, Atomic),
    Bind(Bind),
    Invalidate(u32),
}

impl Operation {
    /// The place in the responder's memory that it names.
    pub fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Write(remote, _) | Self::Read(remote) | Self::Atomic(remote, _) => Some(remote),
            _ => None,
        }
    }

    /// Whether data comes back, so that the request's own buffers are written and not read.
    #[inline(always)]
    pub fn has_response(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }
}

/// The destination of a UD request. The engine sets the path's port.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Datagram {
    pub path: Path,
    pub qpn: u32,
    pub qkey: u32,
}

/// A decoded send WQE.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Request {
    pub operation: Operation,
    pub signaled: bool,
    pub solicited: bool,
    pub data: Few<DataSegment>,
    pub datagram: Option<Datagram>,
    /// On an XRC QP, the responder's SRQ.
    pub xrc_srq: u32,
}

impl Request {
    /// Its buffers, without any inline data.
    pub fn sges(&self) -> impl Iterator<Item = Sge> {
        self.data
            .iter()
            .filter_map(|piece| if let DataSegment::Pointer(sge) = piece { Some(*sge) } else { None })
    }

    /// The length of its data.
    pub fn length(&self) -> u64 {
        let length = |piece: &DataSegment| match piece {
            DataSegment::Pointer(sge) => sge.length,
            DataSegment::Inline(bytes) => bytes.len() as u64,
        };
        self.data.iter().map(length).sum()
    }
}

/// An entry of a send queue.
#[derive(Clone)]
pub struct Wqe {
    /// The cursor after it.
    pub next: Cursor,
    /// The NIC's own opcode, for the CQE.
    pub opcode: u8,
    /// All of its bytes.
    pub bytes: WqeBytes,
    /// The decoded request.
    pub request: Result<Request, Malformed>,
}

/// An entry of a receive queue.
pub struct Receive {
    /// What its CQE calls it.
    pub index: u32,
    /// The cursor after it.
    pub next: Cursor,
    /// How many more are posted.
    pub remaining: u32,
    /// All of its bytes.
    pub bytes: WqeBytes,
    /// Its buffers.
    pub scatter: Result<Few<Sge>, Malformed>,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Failure {
    LocalLength,
    LocalOperation,
    LocalProtection,
    Flushed,
    WindowBind,
    LocalAccess,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetriesExceeded,
    RnrRetriesExceeded,
}

/// The network header of a received packet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub enum NetworkHeader {
    /// InfiniBand without a GRH.
    #[default]
    None,
    /// InfiniBand with a GRH, or RoCE v1.
    Grh,
    Ipv6,
    Ipv4,
}

/// Who sent a message.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct PacketSource {
    pub qpn: u32,
    pub lid: u16,
    pub mac: [u8; 6],
    pub service_level: u8,
    pub header: NetworkHeader,
}

/// Which kind of work has completed.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Work {
    /// `opcode` is [`Wqe::opcode`].
    Sent { opcode: u8 },
    /// `written` tells a write with immediate data from a send. `srq` is 0 for the QP's own queue.
    Received { written: bool, extra: ImmOrInvalidate, origin: PacketSource, srq: u32 },
}

/// What a CQE has to say.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Completion<'a> {
    pub qpn: u32,
    pub work: Work,
    /// The send cursor at the WQE, or [`Receive::index`].
    pub index: u32,
    pub failure: Option<Failure>,
    pub length: u32,
    pub solicited: bool,
    /// The message, if it goes into the CQE.
    pub data: &'a [u8],
}
