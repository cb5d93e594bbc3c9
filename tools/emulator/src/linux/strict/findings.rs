//! The words of a finding.

use std::collections::HashSet;
use std::fmt::Write;

use super::site::ReturnAddresses;
use super::{Posting, StrictCard};
use crate::device::{Atomic, ImmOrInvalidate, Operation, Sge, Wqe};
use crate::fabric::strict::BadMemory;
use crate::report;

/// Whose memory a finding is about.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Side {
    /// What the request's SGEs name.
    Local,
    /// What its rkey names.
    Remote,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Mistake {
    SourceChanged,
    Memory(Side, BadMemory),
    /// The provider's mistake, unless the program has written over the ring.
    WqeChanged,
}

impl Mistake {
    fn words(self) -> String {
        let (side, memory) = match self {
            Self::SourceChanged => return "the source buffer was changed before the card had read it".into(),
            Self::WqeChanged => {
                return "a WQE was changed after the provider had given it to the card".into();
            }
            Self::Memory(Side::Local, memory) => ("local", memory),
            Self::Memory(Side::Remote, memory) => ("remote", memory),
        };
        match memory {
            BadMemory::Deregistered => format!("the {side} region was deregistered with a request in flight"),
            BadMemory::Replaced => {
                format!("the {side} region's memory has been unmapped or replaced since it was registered")
            }
            BadMemory::Freed => format!("the {side} buffer has been freed"),
            BadMemory::Unallocated => format!("the {side} buffer reaches outside its heap allocation"),
        }
    }
}

pub(super) struct Finding {
    pub device: u8,
    /// The kind of queue, and its number.
    pub queue: (&'static str, u32),
    pub mistake: Mistake,
    /// From [`describe_send`] or [`describe_receive`].
    pub request: String,
    pub posting: Option<Posting>,
}

/// The mistakes that this process has printed, each with the return addresses of its post.
pub(super) type Printed = HashSet<(Mistake, Option<ReturnAddresses>)>;

fn describe(opcode: &str, posting: Option<&Posting>, length: u64, sges: impl Iterator<Item = Sge>) -> String {
    let wr_id = posting.map_or("unknown".into(), |posting| format!("{:#x}", posting.wr_id));
    let buffers: Vec<_> =
        sges.map(|sge| format!("{} at {:#x} lkey {:#x}", sge.length, sge.address, sge.key)).collect();
    let local = if buffers.is_empty() { String::new() } else { format!(", local [{}]", buffers.join(", ")) };
    format!("{opcode} (wr_id {wr_id}) of {length} bytes{local}")
}

pub(super) fn describe_send(wqe: &Wqe, posting: Option<&Posting>) -> String {
    let request = match &wqe.request {
        Ok(request) => request,
        Err(fault) => return format!("a request whose {fault}"),
    };
    let opcode = match request.operation {
        Operation::Nop => "NOP",
        Operation::Send(ImmOrInvalidate::None) => "SEND",
        Operation::Send(ImmOrInvalidate::Immediate(_)) => "SEND_WITH_IMM",
        Operation::Send(ImmOrInvalidate::Invalidate(_)) => "SEND_WITH_INV",
        Operation::Write(_, ImmOrInvalidate::None) => "RDMA_WRITE",
        Operation::Write(..) => "RDMA_WRITE_WITH_IMM",
        Operation::Read(_) => "RDMA_READ",
        Operation::Atomic(_, Atomic::CompareSwap { .. }) => "ATOMIC_CMP_AND_SWP",
        Operation::Atomic(_, Atomic::FetchAdd(_)) => "ATOMIC_FETCH_AND_ADD",
        Operation::Bind(_) => "BIND_MW",
        Operation::Invalidate(_) => "LOCAL_INV",
    };
    let mut text = describe(opcode, posting, request.length(), request.sges());
    if let Some(remote) = request.operation.remote() {
        let _ = write!(text, ", remote {:#x} rkey {:#x}", remote.address, remote.rkey);
    }
    text
}

pub(super) fn describe_receive(sges: &[Sge], posting: Option<&Posting>) -> String {
    describe("receive", posting, sges.iter().map(|sge| sge.length).sum(), sges.iter().copied())
}

impl StrictCard<'_> {
    /// Counts a finding, and prints it unless this process has made the same mistake at the same place before.
    ///
    /// It prints with the fabric locked, so that the program cannot see a completion and exit first.
    #[cold]
    pub(super) fn report(&mut self, finding: Finding) {
        let Finding { device, queue: (kind, number), mistake, request, posting } = finding;
        self.fabric.findings.count_one();
        let site = posting.map(|posting| posting.site);
        if !self.strict.printed.insert((mistake, site.as_ref().map(|site| site.addresses))) {
            return;
        }
        let (name, process) = (self.fabric.device(device).name.as_str(), std::process::id());
        let calls = site.map_or(Vec::new(), |site| site.lines());
        let mut lines =
            vec![format!("{name}: {kind} {number:#x}: {}.", mistake.words()), format!("{request}.")];
        lines.push(format!("Posted by process {process}{}", if calls.is_empty() { "." } else { " in:" }));
        lines.extend(calls.iter().map(|call| format!("  {call}")));
        let text = lines.join("\nferroce:   ");
        self.fabric.findings.keep(&text);
        report(format!("finding: {text}"));
    }
}
