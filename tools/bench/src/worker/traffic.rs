//! The requests of a batch, and the lean loops that post and poll them.

use super::fixture::{Fixture, MIXED_INLINE, MIXED_POINTERS, PIECE_BYTES, Queues};
use crate::case::{BATCH, Case, Condition, Data};
use anyhow::{Result, ensure};
use ferroce_floor::MIXED;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use std::hint::black_box;
use std::ptr::null_mut;

/// One call: the C queue and the head of its list. Raw, so that the loop loads what a C program would.
#[derive(Clone, Copy)]
pub struct Call {
    pub queue: *mut (),
    pub list: *mut (),
}

// SAFETY: a stream owns the requests that its calls point to, and verbs objects are thread-safe.
unsafe impl Send for Call {}

/// Makes the calls of a batch, and gives the bitwise OR of their results.
///
/// # Safety
/// Each call has a live queue and a list of the kind that the loop posts.
pub type PostLoop = unsafe fn(&[Call], &Fixture) -> i32;

macro_rules! post_loop {
    ($name:ident, $queue:ty) => {
        #[inline(never)]
        pub unsafe fn $name(calls: &[Call], _: &Fixture) -> i32 {
            let mut bad = null_mut();
            calls.iter().fold(0, |results, call| {
                let queue = call.queue.cast::<$queue>();
                // SAFETY: by the contract of `PostLoop`.
                let result = unsafe {
                    let post = (*(*queue).context).ops.$name.unwrap_unchecked();
                    post(queue, call.list.cast(), &mut bad)
                };
                results | result
            })
        }
    };
}
post_loop!(post_send, ibv_qp);
post_loop!(post_recv, ibv_qp);
post_loop!(post_srq_recv, ibv_srq);

/// How a request is given its data.
mod setter {
    pub const NONE: u8 = 0;
    pub const SGE: u8 = 1;
    pub const SGE_LIST: u8 = 2;
    pub const INLINE: u8 = 3;
    pub const INLINE_LIST: u8 = 4;
    /// Each request says which.
    pub const ANY: u8 = 5;
}

/// The loop that posts a case's lists through `ibv_wr_*`, as perftest does. It is compiled for that case's kind of
/// request, so that it takes no branch that a program would not.
pub fn builder_loop(case: &Case) -> PostLoop {
    use setter::*;
    let setter = match (case.opcode, case.data) {
        (MIXED, _) => ANY,
        (IBV_WR_BIND_MW | IBV_WR_LOCAL_INV, _) => NONE,
        (_, Data::Pointers(1)) => SGE,
        (_, Data::Pointers(_)) => SGE_LIST,
        (_, Data::Inline(_)) => INLINE,
        (_, Data::InlinePair) => INLINE_LIST,
    };
    macro_rules! loops {
        ($(($transport:ident, $opcode:ident, $setter:ident),)*) => {
            match (case.transport, case.opcode, setter) {
                $(($transport, $opcode, $setter) => build_batches::<$transport, $opcode, $setter>,)*
                _ => unreachable!("`{case}` has no loop"),
            }
        };
    }
    loops! {
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE, SGE),
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE, SGE_LIST),
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, SGE),
        (IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, SGE_LIST),
        (IBV_QPT_RC, IBV_WR_SEND, SGE),
        (IBV_QPT_RC, IBV_WR_SEND, INLINE),
        (IBV_QPT_RC, IBV_WR_SEND, INLINE_LIST),
        (IBV_QPT_RC, IBV_WR_SEND_WITH_IMM, SGE),
        (IBV_QPT_RC, IBV_WR_SEND_WITH_INV, SGE),
        (IBV_QPT_RC, IBV_WR_RDMA_READ, SGE),
        (IBV_QPT_RC, IBV_WR_ATOMIC_CMP_AND_SWP, SGE),
        (IBV_QPT_RC, IBV_WR_ATOMIC_FETCH_AND_ADD, SGE),
        (IBV_QPT_RC, IBV_WR_BIND_MW, NONE),
        (IBV_QPT_RC, IBV_WR_LOCAL_INV, NONE),
        (IBV_QPT_RC, MIXED, ANY),
        (IBV_QPT_UC, IBV_WR_SEND, SGE),
        (IBV_QPT_UD, IBV_WR_SEND, SGE),
        (IBV_QPT_XRC_SEND, IBV_WR_SEND, SGE),
    }
}

/// A [`PostLoop`] that makes one `ibv_wr_*` batch of each list.
unsafe fn build_batches<const TRANSPORT: u32, const OPCODE: u32, const SETTER: u8>(
    calls: &[Call],
    fixture: &Fixture,
) -> i32 {
    calls.iter().fold(0, |results, call| {
        // SAFETY: by the contract of `PostLoop`.
        let (mut batch, mut next) = unsafe { (QpEx::from_raw(call.queue.cast()).start(), call.list.cast()) };
        loop {
            // SAFETY: by the contract of `PostLoop`, and no list is empty.
            next = unsafe { build::<TRANSPORT, OPCODE, SETTER>(&mut batch, &*next, fixture) };
            if next.is_null() {
                return results
                    | batch.complete().map_or_else(|error| error.raw_os_error().unwrap_or(-1), |()| 0);
            }
        }
    })
}

#[inline(always)]
unsafe fn build<const TRANSPORT: u32, const OPCODE: u32, const SETTER: u8>(
    batch: &mut Batch,
    wr: &ibv_send_wr,
    fixture: &Fixture,
) -> *mut ibv_send_wr {
    // SAFETY: `requests` made `wr` for this fixture, and the opcode says which members are set.
    unsafe {
        let target = Remote { address: wr.wr.rdma.remote_addr, rkey: wr.wr.rdma.rkey };
        let (atomic, word) = (&wr.wr.atomic, wr.__bindgen_anon_1.imm_data);
        let counter = Remote { rkey: atomic.rkey, ..target };
        let mut begin = |op| _ = batch.request(wr.wr_id, wr.send_flags, op);
        match if OPCODE == MIXED { wr.opcode } else { OPCODE } {
            IBV_WR_SEND => begin(Op::Send),
            IBV_WR_SEND_WITH_IMM => begin(Op::SendImmediate(word)),
            IBV_WR_SEND_WITH_INV => begin(Op::SendInvalidate(word)),
            IBV_WR_RDMA_WRITE => begin(Op::Write(target)),
            IBV_WR_RDMA_WRITE_WITH_IMM => begin(Op::WriteImmediate(target, word)),
            IBV_WR_RDMA_READ => begin(Op::Read(target)),
            IBV_WR_ATOMIC_FETCH_AND_ADD => begin(Op::FetchAdd(counter, atomic.compare_add)),
            IBV_WR_LOCAL_INV => begin(Op::LocalInvalidate(word)),
            IBV_WR_BIND_MW => begin(Op::Bind(fixture.binding.as_ref().unwrap_unchecked())),
            _ => begin(Op::CompareSwap { target: counter, compare: atomic.compare_add, swap: atomic.swap }),
        }
        match TRANSPORT {
            IBV_QPT_UD => {
                _ = batch.to_unchecked(fixture.ah.as_ref().unwrap_unchecked(), wr.wr.ud.remote_qpn, QKEY)
            }
            IBV_QPT_XRC_SEND => _ = batch.to_srq(wr.qp_type.xrc.remote_srqn),
            _ => {}
        }
        let pieces = std::slice::from_raw_parts(wr.sg_list.cast::<Sge>(), wr.num_sge as usize);
        let setter = match SETTER {
            setter::ANY if wr.send_flags & IBV_SEND_INLINE != 0 => setter::INLINE,
            setter::ANY if pieces.len() == 1 => setter::SGE,
            setter::ANY => setter::SGE_LIST,
            known => known,
        };
        match setter {
            setter::SGE => _ = batch.sge(*pieces.get_unchecked(0)),
            setter::SGE_LIST => _ = batch.sge_list(pieces),
            setter::INLINE => _ = batch.inline(*pieces.get_unchecked(0)),
            // An SGE whose key is zero has the bytes of an `ibv_data_buf`.
            setter::INLINE_LIST => _ = batch.inline_buffers(&*wr.sg_list.cast::<[ibv_data_buf; 2]>()),
            _ => {}
        }
    }
    wr.next
}

/// The pieces that a fixture's requests choose from.
pub struct Pieces<'a> {
    pub pointers: Vec<Sge<'a>>,
    /// The SGE at index `n` has `n` bytes.
    pub short: Vec<Sge<'a>>,
    /// Those of [`Data::InlinePair`], which have no key.
    pair: [Sge<'a>; 2],
    with_wrong_key: [Sge<'a>; 1],
}

impl<'a> Pieces<'a> {
    pub fn new(mr: &'a Mr) -> Self {
        let pointers = (0..16).map(|index| mr.sge(index * PIECE_BYTES, PIECE_BYTES)).collect();
        let pair = [mr.sge(0, 8), mr.sge(8, 24)].map(|piece| piece.with_key(0));
        let with_wrong_key = [mr.sge(0, PIECE_BYTES).with_key(!mr.lkey())];
        Self { pointers, pair, with_wrong_key, short: (0..=1024).map(|length| mr.sge(0, length)).collect() }
    }
}

/// The fewest send requests that can be posted over and over to make the case's batches.
pub fn requests<'a>(
    fixture: &'a Fixture,
    queues: &Queues,
    pieces: &'a Pieces,
    random: &mut fastrand::Rng,
) -> Vec<SendWr<'a>> {
    let case = &fixture.case;
    let count = if case.opcode == MIXED { BATCH } else { case.per_call.max(case.signal_every) };
    let (target, key) =
        (fixture.mr.remote(32 * PIECE_BYTES), fixture.binding.as_ref().map_or(1, |bound| bound.rkey));
    let request = |index: usize| {
        let opcode =
            if case.opcode == MIXED { random.u32(..=IBV_WR_ATOMIC_FETCH_AND_ADD) } else { case.opcode };
        let data = match case.data {
            data if case.opcode != MIXED => data,
            _ if opcode < IBV_WR_RDMA_READ && random.bool() => Data::Inline(random.usize(1..=MIXED_INLINE)),
            _ => Data::Pointers(random.usize(1..=MIXED_POINTERS)),
        };
        let (mut list, mut flags) = match data {
            _ if case.condition == Condition::BadKey => (&pieces.with_wrong_key[..], 0),
            Data::Pointers(count) => (&pieces.pointers[..count], 0),
            Data::Inline(bytes) => (&pieces.short[bytes..=bytes], IBV_SEND_INLINE),
            Data::InlinePair => (&pieces.pair[..], IBV_SEND_INLINE),
        };
        if (index + 1).is_multiple_of(case.signal_every) {
            flags |= IBV_SEND_SIGNALED;
        }
        let op = match (opcode, &fixture.binding) {
            (IBV_WR_SEND, _) => Op::Send,
            (IBV_WR_SEND_WITH_IMM, _) => Op::SendImmediate(7),
            (IBV_WR_SEND_WITH_INV, _) => Op::SendInvalidate(key),
            (IBV_WR_RDMA_WRITE_WITH_IMM, _) => Op::WriteImmediate(target, 7),
            (IBV_WR_RDMA_READ, _) => Op::Read(target),
            (IBV_WR_ATOMIC_CMP_AND_SWP, _) => Op::CompareSwap { target, compare: 1, swap: 2 },
            (IBV_WR_ATOMIC_FETCH_AND_ADD, _) => Op::FetchAdd(target, 1),
            (IBV_WR_LOCAL_INV, _) => Op::LocalInvalidate(key),
            (IBV_WR_BIND_MW, Some(binding)) => Op::Bind(binding),
            _ => Op::Write(target),
        };
        match op {
            Op::CompareSwap { .. } | Op::FetchAdd(..) => list = &pieces.short[8..=8],
            Op::LocalInvalidate(_) | Op::Bind(_) => list = &[],
            _ => {}
        }
        let wr = SendWr::new(index as u64 + 1, op, list).flags(flags);
        match &fixture.ah {
            Some(ah) => wr.to(ah, queues.peer.as_ref().map_or(1, |(peer, _)| peer.number()), QKEY),
            None => wr.to_srq(1),
        }
    };
    (0..count).map(request).collect()
}

/// The completions that a batch should give.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub completions: usize,
    pub id_sum: u64,
    /// The bitwise OR of their statuses.
    pub status: ibv_wc_status,
}

/// How often a loop may find the queue empty before it gives up: seconds, at a few nanoseconds each.
const EMPTY_POLLS: u64 = 2_000_000_000;

/// Takes the expected completions through `ibv_poll_cq`, `room.len()` at a time.
#[inline(never)]
pub fn poll(cq: &Cq, room: &mut [ibv_wc], expected: Tally) -> Result<()> {
    let (mut found, mut patience) = (Tally::default(), EMPTY_POLLS);
    while found.completions < expected.completions && patience > 0 {
        let count = cq.poll(room)?;
        // SAFETY: a provider returns no more than it was asked for.
        for completion in unsafe { room.get_unchecked(..count) } {
            (found.id_sum, found.status) =
                (found.id_sum + completion.wr_id, found.status | completion.status);
        }
        (found.completions, patience) = (found.completions + count, patience - 1);
    }
    verdict(found, expected)
}

/// Takes the expected completions through `ibv_start_poll`, `per_call` in each session.
#[inline(never)]
pub fn poll_extended<const READERS: bool>(cq: &CqEx, per_call: usize, expected: Tally) -> Result<()> {
    let (mut found, mut patience) = (Tally::default(), EMPTY_POLLS);
    while found.completions < expected.completions && patience > 0 {
        patience -= 1;
        let Some(mut poll) = cq.start_poll()? else { continue };
        let last = found.completions + per_call;
        loop {
            (found.id_sum, found.status) = (found.id_sum + poll.wr_id(), found.status | poll.status());
            if READERS {
                let sender = poll.read_qp_num() ^ poll.read_src_qp() ^ poll.read_imm_data();
                black_box(poll.read_opcode() ^ poll.read_byte_len() ^ poll.read_wc_flags() ^ sender);
            }
            found.completions += 1;
            if found.completions == last || !poll.advance()? {
                break;
            }
        }
    }
    verdict(found, expected)
}

fn verdict(found: Tally, expected: Tally) -> Result<()> {
    ensure!(found.status == expected.status, "a request ended with: {}", status_text(found.status));
    ensure!(found == expected, "expected {expected:?}, but polled {found:?}");
    Ok(())
}
