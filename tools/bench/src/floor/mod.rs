//! The floor: the least that a provider could do for a case, behind the same indirect calls.
//!
//! It takes over queues that the stock provider has made, and writes the same WQEs, records, fences and
//! doorbells. It takes no lock, checks nothing, and knows the shape of its requests when it is compiled.
//! It shares no code with ferroce.
//!
//! Every `unsafe fn` here needs the same: live queues that one thread uses, within their capacity.
#![allow(unsafe_op_in_unsafe_fn)]

mod hns;
mod mellanox;
mod memory;
mod mlx4;
mod mlx5;
mod polling;
mod posting;

use crate::case::{Case, Timed};
use crate::worker::{Fixture, NullNic};
use anyhow::{Result, bail};
use ferroce_emulator::probe::Layout;
use ferroce_verbs::abi::*;
use ferroce_verbs::{CqEx, Handle, Qp};
use memory::{Ring, Segment};
use std::cell::UnsafeCell;
use std::hint::select_unpredictable;
use std::ptr::null_mut;
use std::sync::Arc;

/// The arguments of a send request, apart from its data.
#[derive(Clone, Copy, Default)]
struct Request {
    id: u64,
    opcode: ibv_wr_opcode,
    flags: u32,
    /// Immediate data or a key, in the byte order of verbs.
    word: u32,
    address: u64,
    rkey: u32,
    /// The operands of an atomic, as `ibv_send_wr` has them.
    compare_add: u64,
    swap: u64,
    /// The remote QP of a datagram, or the remote SRQ.
    target: u32,
    /// The SGE came as the arguments of `ibv_wr_set_sge`, and is in registers.
    scalar: bool,
    /// The opcode is no constant, and cannot be predicted.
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

/// What a doorbell needs to know of the last WQE.
#[derive(Clone, Copy, Default)]
struct Written {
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

#[repr(C)]
struct FloorQp {
    verbs: ibv_qp_ex,
    send: Ring,
    doorbell: *mut u8,
    /// Where whole WQEs are copied to, if not to the doorbell.
    blueflame: *mut u8,

    request: Request,
    last: Written,
    built: u32,
    /// hns: the extended SGEs, or an SRQ's index queue.
    extra: Ring,
    receive: Ring,
    /// The stock provider's last WQE.
    template: [Segment; 12],
    srq: ibv_srq,
    layout: Layout,
}

#[repr(C)]
struct FloorCq {
    verbs: ibv_cq_ex,
    ring: Ring,
    current: *const u8,
    first_qpn: u32,
    /// For each QP, its ring of the direction that is polled.
    by_qpn: Vec<*const Ring>,
    doorbell: *mut u8,
}

/// One family's formats.
trait Format {
    /// Where the doorbells are in their pages.
    const DOORBELL: u64;
    const CQ_DOORBELL: u64;
    unsafe fn send<const TRANSPORT: u32>(
        qp: &mut FloorQp,
        request: &Request,
        pieces: &[ibv_sge],
        inline: bool,
    ) -> Written;
    unsafe fn ring(qp: &mut FloorQp, count: u32, last: Written);
    unsafe fn receive<const SRQ: bool>(qp: &mut FloorQp, pieces: &[ibv_sge]);
    unsafe fn publish_receives<const SRQ: bool>(qp: &mut FloorQp);
    /// The next CQE, if the NIC has written it.
    unsafe fn peek(ring: &Ring) -> Option<*const u8>;
    unsafe fn decode<const RECEIVE: bool>(cqe: *const u8) -> Entry;
    /// Copies 32 bytes from a CQE to the receive at `wqe`.
    unsafe fn scatter(cqe: *const u8, wqe: *const u8);
    unsafe fn publish_consumed(cq: &FloorCq);
    unsafe fn arm(cq: &FloorCq);
    /// Makes an SRQ's entries follow each other in order.
    unsafe fn chain(_srq: &Ring) {}
}

/// Keeps a floor object, and the stock objects that own its rings.
struct Kept<T>(UnsafeCell<T>);

// SAFETY: the floor is used by one thread at a time.
unsafe impl<T> Send for Kept<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Kept<T> {}

/// Replaces a fixture's queues with the floor's.
pub fn take_over(fixture: &mut Fixture, nic: &NullNic) -> Result<()> {
    match fixture.device.split('_').next() {
        Some("mlx5") => replace::<mlx5::Mlx5>(fixture, nic),
        Some("mlx4") => replace::<mlx4::Mlx4>(fixture, nic),
        Some("hns") => replace::<hns::Hns>(fixture, nic),
        _ => bail!("there is no floor for {}", fixture.device),
    }
}

fn replace<F: Format>(fixture: &mut Fixture, nic: &NullNic) -> Result<()> {
    let case: Case = fixture.case;
    let receives = matches!(case.timed, Timed::Receives | Timed::ReceiveCompletions);
    fixture.builder = case.extended && case.timed == Timed::Sends;
    let queues = &mut fixture.queues[0];
    let mut owned: Vec<Arc<dyn Send + Sync>> = vec![Arc::new(Kept(queues.clone().into()))];
    fn keep<T: 'static>(owned: &mut Vec<Arc<dyn Send + Sync>>, value: T) -> *mut T {
        let kept = Arc::new(Kept(value.into()));
        owned.push(kept.clone());
        kept.0.get()
    }

    let posting = || case.specialise::<posting::Posting<F>>();
    let mut context = ibv_context::default();
    context.ops.post_send = Some(posting().0);
    posting::install_receives::<F>(&mut context.ops, &case);
    let mut cq_verbs = ibv_cq_ex::default();
    let install = if receives { polling::install::<F, true> } else { polling::install::<F, false> };
    install(&mut context.ops, &mut cq_verbs);
    if case.timed == Timed::EmptyPolls {
        context.ops.poll_cq = Some(polling::poll_empty::<F>);
    }
    let context = keep(&mut owned, context);
    cq_verbs.context = context;

    let first_qpn = queues.qps.iter().map(Qp::number).min().unwrap_or(0);
    let (mut by_qpn, mut floor_qps) = (Vec::new(), Vec::new());
    for qp in &queues.qps {
        let layout = nic.layout(qp)?;
        let mut floor = FloorQp {
            verbs: posting().1,
            send: Ring::new(&layout.send),
            doorbell: (layout.send.doorbell + F::DOORBELL) as *mut u8,
            blueflame: layout.push_page as *mut u8,

            request: Request::default(),
            last: Written::default(),
            built: 0,
            extra: Ring::new(if case.srq { &layout.srq_indexes } else { &layout.extended_sges }),
            receive: Ring::new(&layout.receive),
            template: Default::default(),
            srq: ibv_srq { context, ..Default::default() },
            layout,
        };
        floor.verbs.qp_base = ibv_qp { context, qp_num: qp.number(), ..Default::default() };
        // SAFETY: the NIC vouches for the rings, and `owned` keeps them and the floor's QP.
        unsafe {
            if layout.send.next > 0 {
                floor.template = std::array::from_fn(|index| floor.send.segment(0, index as u32).read());
            }
            if case.srq {
                F::chain(&floor.receive);
            }
            let floor = keep(&mut owned, floor);
            let index = (qp.number() - first_qpn) as usize;
            by_qpn.resize(by_qpn.len().max(index + 1), std::ptr::null());
            by_qpn[index] = if receives { &raw const (*floor).receive } else { &raw const (*floor).send };
            floor_qps.push(floor);
        }
    }
    let layout = nic.layout(&queues.qps[0])?;
    let (ring, doorbell) =
        (Ring::new(&layout.completions[0]), (layout.completions[0].doorbell + F::CQ_DOORBELL) as *mut u8);
    let cq =
        keep(&mut owned, FloorCq { verbs: cq_verbs, ring, current: null_mut(), first_qpn, by_qpn, doorbell });

    extern "C" fn nothing<T>(_: *mut T) -> i32 {
        0
    }
    let owned: Arc<dyn Send + Sync> = Arc::new(owned);
    let parents = || vec![owned.clone()];
    // SAFETY: each floor object starts with, or holds, the C object, and `owned` keeps them all.
    unsafe {
        queues.cq = Handle::adopt(cq.cast(), nothing, parents)?;
        queues.cq_ex = Some(CqEx::assume(queues.cq.clone(), 0));
        if case.srq {
            queues.srq = Some(Handle::adopt(&raw mut (*floor_qps[0]).srq, nothing, parents)?);
        }
        for (qp, floor) in queues.qps.iter_mut().zip(floor_qps) {
            qp.handle = Handle::adopt(floor.cast(), nothing, parents)?;
        }
    }
    Ok(())
}
