//! The floor: the least that a provider could do for a case, behind the same indirect calls.
//!
//! It takes over queues that the stock provider has made, and writes the same WQEs, records, fences and
//! doorbells. It takes no lock, checks nothing, and knows the kind of its requests when it is compiled.
//! It shares no code with ferroce. The safe floor adds what no provider may leave out: see `guard`.
//!
//! The benchmark loads it as `libferroce_floor.so`. A provider is a shared library too, and on some CPUs a call into one
//! costs more than a call within the program.
//!
//! Every `unsafe fn` here has one contract: the queues are live, one thread uses them, they never overflow, and each
//! request has the kind that the code was compiled for.
#![allow(unsafe_op_in_unsafe_fn)]

mod guard;
mod hns;
mod mellanox;
mod memory;
mod mlx4;
mod mlx5;
mod polling;
mod posting;
mod receiving;
mod request_kind;

use ferroce_emulator::probe::Layout;
use ferroce_verbs_abi::*;
use guard::{Lock, QueueChecks};
use memory::{Ring, Segment};
pub use request_kind::{MIXED, RequestKind, data};
use std::hint::select_unpredictable;
use std::mem::MaybeUninit;

/// The arguments of a send request, apart from its data.
#[derive(Clone, Copy, Default)]
struct Request {
    id: u64,
    opcode: ibv_wr_opcode,
    flags: u32,
    /// Immediate data, in the byte order of verbs.
    word: u32,
    address: u64,
    rkey: u32,
    /// The operands of an atomic, as `ibv_send_wr` has them.
    compare_add: u64,
    swap: u64,
    /// Where a datagram goes.
    remote_qpn: u32,
    /// Whether the opcode varies at run time, so that a branch on it would be mispredicted.
    mixed: bool,
}

impl Request {
    /// Its immediate data, or zero.
    #[inline(always)]
    fn immediate(&self) -> u32 {
        select_unpredictable(self.opcode | 2 == IBV_WR_SEND_WITH_IMM, self.word, 0)
    }

    /// An atomic's operands, in a WQE's order.
    #[inline(always)]
    fn operands(&self) -> (u64, u64) {
        let swaps = self.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
        (
            select_unpredictable(swaps, self.swap, self.compare_add),
            select_unpredictable(swaps, self.compare_add, 0),
        )
    }
}

/// The data of a send request.
#[derive(Clone, Copy)]
struct Data<'a> {
    pieces: &'a [ibv_sge],
    inline: bool,
    /// The SGE came as the arguments of `ibv_wr_set_sge`, and is in registers.
    scalar: bool,
    /// Whether the size varies at run time, so that a branch on it would be mispredicted.
    mixed: bool,
}

/// A WQE whose data and control segment are still to be written.
#[derive(Clone, Copy, Default)]
struct PartialWqe {
    /// The fields of the control segment that are known so far.
    words: [u64; 2],
    segments: u32,
    /// Where it is, as a counter and in memory.
    start: u32,
    first: *mut Segment,
}

/// What a doorbell needs to know of the last WQE.
#[derive(Clone, Copy, Default)]
struct LastWqe {
    start: u32,
    segments: u32,
    /// Whether stock would copy it to the NIC, where that depends on more than its size.
    pushed: bool,
}

/// A decoded CQE. Its reader inlines the decoder, so fields that it does not use cost nothing.
struct Entry {
    qpn: u32,
    index: u32,
    opcode: ibv_wc_opcode,
    length: u32,
    immediate: u32,
    source: u32,
    flags: u32,
    holds_data: bool,
}

/// A QP, which starts with the C object.
#[repr(C)]
pub struct FloorQp {
    verbs: ibv_qp_ex,
    sender: QueueChecks,
    send: Ring,
    doorbell: *mut u8,
    /// Where whole WQEs are copied to, if not to the doorbell.
    blueflame: *mut u8,

    request: Request,
    opened: PartialWqe,
    last: LastWqe,
    list_start: u32,
    /// hns: the extended SGEs, or an SRQ's index queue.
    extra: Ring,
    receive: Ring,
    receiver: QueueChecks,
    /// A WQE that the stock provider wrote, from which datagrams take their address vector.
    template: [Segment; 4],
    /// The C object of its SRQ.
    pub srq: ibv_srq,
    layout: Layout,
}

/// A CQ, which starts with the C object.
#[repr(C)]
pub struct FloorCq {
    verbs: ibv_cq_ex,
    ring: Ring,
    current: *const u8,
    first_qpn: u32,
    /// For each QP, its ring of the direction that is polled.
    by_qpn: Vec<*mut Ring>,
    doorbell: *mut u8,
    lock: Lock,
}

/// One family's formats.
trait Format {
    /// Where the doorbells are in their pages.
    const DOORBELL: u64;
    const CQ_DOORBELL: u64;
    unsafe fn open<const TRANSPORT: u32>(qp: &FloorQp, start: u32, request: &Request) -> PartialWqe;
    unsafe fn close<const TRANSPORT: u32>(qp: &mut FloorQp, opened: PartialWqe, data: Data) -> LastWqe;
    unsafe fn ring(qp: &mut FloorQp, is_alone: bool, last: LastWqe);
    unsafe fn receive<const SRQ: bool>(qp: &FloorQp, head: u32, pieces: &[ibv_sge]);
    unsafe fn publish_receives<const SRQ: bool>(qp: &mut FloorQp);
    /// The next CQE, if the NIC has written it.
    unsafe fn peek(ring: &Ring) -> Option<*const u8>;
    unsafe fn decode<const RECEIVE: bool>(cqe: *const u8) -> Entry;
    /// Copies 32 bytes from a CQE to the receive at `wqe`.
    unsafe fn scatter(cqe: *const u8, wqe: *const u8);
    unsafe fn publish_consumed(cq: &FloorCq);
    unsafe fn arm(cq: &FloorCq);
    /// Makes an SRQ's entries follow each other in order.
    unsafe extern "C" fn chain(_srq: &Ring) {}
}

/// The NICs that have a floor.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub enum Family {
    Mlx5,
    Mlx4,
    Hns,
}

/// What is polled for.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
#[allow(missing_docs)]
pub enum Polled {
    Sends,
    Receives,
    Nothing,
}

/// The floor's code for one case.
#[repr(C)]
pub struct Calls {
    /// The ops table of the context that the floor's queues point to.
    pub operations: ibv_context_ops,
    qp: ibv_qp_ex,
    cq: ibv_cq_ex,
    chain: unsafe extern "C" fn(&Ring),
    doorbell: u64,
    cq_doorbell: u64,
    polled: Polled,
}

/// The code of the floor, or of the `safe` floor, for requests of this `request_kind`. Says whether there is such code.
#[unsafe(no_mangle)]
pub extern "C" fn ferroce_floor_calls(
    family: Family,
    request_kind: RequestKind,
    polled: Polled,
    safe: bool,
    calls: &mut MaybeUninit<Calls>,
) -> bool {
    let found = match (family, safe) {
        (Family::Mlx5, false) => Calls::of::<mlx5::Mlx5, false>(request_kind, polled),
        (Family::Mlx4, false) => Calls::of::<mlx4::Mlx4, false>(request_kind, polled),
        (Family::Hns, false) => Calls::of::<hns::Hns, false>(request_kind, polled),
        (Family::Mlx5, true) => Calls::of::<mlx5::Mlx5, true>(request_kind, polled),
        (Family::Mlx4, true) => Calls::of::<mlx4::Mlx4, true>(request_kind, polled),
        (Family::Hns, true) => Calls::of::<hns::Hns, true>(request_kind, polled),
    };
    found.map(|found| calls.write(found)).is_some()
}

impl Calls {
    fn of<F: Format, const SAFE: bool>(request_kind: RequestKind, polled: Polled) -> Option<Self> {
        let ((post_send, qp), mut cq) =
            (posting::entry_points::<F, SAFE>(request_kind)?, ibv_cq_ex::default());
        let mut operations = ibv_context_ops { post_send: Some(post_send), ..Default::default() };
        receiving::install::<F, SAFE>(&mut operations, request_kind.data == data::ONE);
        match polled {
            Polled::Receives => polling::install::<F, SAFE, true>(&mut operations, &mut cq),
            _ => polling::install::<F, SAFE, false>(&mut operations, &mut cq),
        }
        if polled == Polled::Nothing {
            operations.poll_cq = Some(polling::poll_empty::<F>);
            cq.start_poll = Some(polling::start::<F, false, false>);
        }
        Some(Self {
            operations,
            qp,
            cq,
            chain: F::chain,
            doorbell: F::DOORBELL,
            cq_doorbell: F::CQ_DOORBELL,
            polled,
        })
    }

    /// Takes over the rings of a QP.
    ///
    /// # Safety
    /// `layout` describes live rings, which outlive the result.
    pub unsafe fn qp(
        &self,
        context: *mut ibv_context,
        (qp_num, sizes): (u32, &ibv_qp_cap),
        layout: Layout,
        has_srq: bool,
    ) -> FloorQp {
        let (send, receive) = (Ring::new(&layout.send), Ring::new(&layout.receive));
        let [sender, receiver] = QueueChecks::pair(sizes, [&send, &receive]);
        let mut qp = FloorQp {
            verbs: ibv_qp_ex { qp_base: ibv_qp { context, qp_num, ..Default::default() }, ..self.qp },
            sender,
            send,
            doorbell: (layout.send.doorbell + self.doorbell) as *mut u8,
            blueflame: layout.push_page as *mut u8,
            request: Request::default(),
            opened: PartialWqe::default(),
            last: LastWqe::default(),
            list_start: 0,
            extra: Ring::new(if has_srq { &layout.srq_indexes } else { &layout.extended_sges }),
            receive,
            receiver,
            template: Default::default(),
            srq: ibv_srq { context, ..Default::default() },
            layout,
        };
        if layout.send.next > 0 {
            qp.template = std::array::from_fn(|index| qp.send.segment(0, index as u32).read());
        }
        if has_srq {
            (self.chain)(&qp.receive);
        }
        qp
    }

    /// Takes over the ring of the CQ that some `qps` complete on.
    ///
    /// # Safety
    /// The QPs and the CQ's ring outlive the result.
    pub unsafe fn cq(&self, qps: &[*mut FloorQp]) -> FloorCq {
        let number = |qp: &*mut FloorQp| (**qp).verbs.qp_base.qp_num;
        let (first_qpn, mut by_qpn) = (qps.iter().map(number).min().unwrap_or(0), Vec::new());
        for qp in qps {
            let index = (number(qp) - first_qpn) as usize;
            by_qpn.resize(by_qpn.len().max(index + 1), std::ptr::null_mut());
            by_qpn[index] =
                if self.polled == Polled::Receives { &raw mut (**qp).receive } else { &raw mut (**qp).send };
        }
        let (layout, context) = ((*qps[0]).layout.completions[0], (*qps[0]).srq.context);
        FloorCq {
            verbs: ibv_cq_ex { context, ..self.cq },
            ring: Ring::new(&layout),
            current: std::ptr::null(),
            first_qpn,
            by_qpn,
            lock: Lock::default(),
            doorbell: (layout.doorbell + self.cq_doorbell) as *mut u8,
        }
    }
}
