//! The floor of ConnectX-4 and later.

use crate::mellanox::{self, BLUEFLAME_BYTES, OPCODES};
use crate::memory::{Ring, Segment, each, fence, field, join, prefetch, push_block, to_device};
use crate::{Data, Entry, FloorCq, FloorQp, Format, LastWqe, PartialWqe, Request};
use ferroce_verbs_abi::*;

pub struct Mlx5;

impl Format for Mlx5 {
    const DOORBELL: u64 = 0x800;
    const CQ_DOORBELL: u64 = 0x20;

    #[inline(always)]
    unsafe fn open<const TRANSPORT: u32>(qp: &FloorQp, start: u32, request: &Request) -> PartialWqe {
        let (first, mut segments) = (qp.send.segment(start, 0), 1);
        let mut put = |segment: Segment| {
            segment.store(first.add(segments as usize));
            segments += 1;
        };
        let (opcode, word) = (OPCODES[request.opcode as usize % 8], request.immediate().swap_bytes());
        if TRANSPORT == IBV_QPT_UD {
            let [qkey, route] = qp.template[1].words();
            put(Segment::new(qkey, route & !0xffff_ffff | u64::from((request.remote_qpn | 1 << 31).to_be())));
            qp.template[2..4].iter().copied().for_each(&mut put);
        }
        segments +=
            mellanox::remote(request, |index, segment| segment.store(first.add((segments + index) as usize)));
        let head = join((start & 0xffff) << 8 | u32::from(opcode), qp.verbs.qp_base.qp_num << 8);
        PartialWqe { words: [head, join(mellanox::signaled(request, 8), word)], segments, start, first }
    }

    #[inline(always)]
    unsafe fn close<const TRANSPORT: u32>(qp: &mut FloorQp, opened: PartialWqe, data: Data) -> LastWqe {
        let (PartialWqe { words: [head, tail], mut segments, start, first }, Data { pieces, .. }) =
            (opened, data);
        let ring = &qp.send;
        // Only a datagram's header fills the first block.
        let next =
            if TRANSPORT == IBV_QPT_UD { ring.segment(start, 4) } else { first.add(segments as usize) };
        if data.inline {
            let (source, length) = (pieces[0].addr as *const u8, pieces[0].length);
            Segment::new(join(field(source, 0), (length | 1 << 31).to_be()), field(source, 4)).store(next);
            let (rest, at) = ((length + 3) / 16, start.wrapping_mul(64).wrapping_add(segments * 16 + 16));
            // A mixed request has at most two more segments, and always copying two saves a branch.
            if !data.mixed && segments == 1 && rest <= 2 {
                (0..2).for_each(|index| field::<Segment>(source, 12 + index * 16).store(next.add(1 + index)));
            } else {
                ring.copy_in(at, source.add(12), if data.mixed { 2 } else { rest });
            }
            segments += 1 + rest;
        } else {
            let pointer = |piece: &ibv_sge| mellanox::pointer(piece, data.scalar);
            let fits_block = segments as usize + pieces.len() <= 4;
            if pieces.len() <= 1
                || !data.mixed && fits_block
                || (start & ring.mask) + pieces.len() as u32 / 4 + 1 < ring.mask
            {
                each(pieces, |index, piece| pointer(piece).store(next.add(index)));
            } else {
                std::hint::cold_path();
                for (index, piece) in (segments..).zip(pieces) {
                    pointer(piece).store(ring.segment(start, index));
                }
            }
            segments += pieces.len() as u32;
        }
        Segment::big(head | u64::from(segments), tail).store(first);
        qp.send.head = start.wrapping_add((segments + 3) >> 2);
        LastWqe { start, segments, pushed: true }
    }

    #[inline(always)]
    unsafe fn ring(qp: &mut FloorQp, is_alone: bool, last: LastWqe) {
        let (register, first) = (qp.doorbell, qp.send.segment(last.start, 0));
        to_device();
        qp.send.record.add(1).write_volatile((qp.send.head & 0xffff).to_be());
        fence();
        if is_alone && last.segments as usize * 16 <= BLUEFLAME_BYTES {
            push_block(register, first);
            for block in 1..last.segments.div_ceil(4) {
                push_block(register.add(block as usize * 64), qp.send.segment(last.start, block * 4));
            }
        } else {
            register.cast::<u64>().write_volatile(first.cast::<u64>().read());
        }
        fence();
        prefetch(qp.send.segment(qp.send.head, 0));
        qp.doorbell = register.map_addr(|address| address ^ BLUEFLAME_BYTES);
    }

    #[inline(always)]
    unsafe fn receive<const SRQ: bool>(qp: &FloorQp, head: u32, pieces: &[ibv_sge]) {
        mellanox::receive::<SRQ>(qp, head, pieces);
    }

    #[inline(always)]
    unsafe fn publish_receives<const SRQ: bool>(qp: &mut FloorQp) {
        mellanox::publish_receives::<SRQ>(qp);
    }

    #[inline(always)]
    unsafe fn peek(ring: &Ring) -> Option<*const u8> {
        let cqe = ring.segment(ring.head, 0).cast::<u8>();
        let last = cqe.add(63).read_volatile();
        (last < 0xf0 && (last & 1 != 0) == ring.odd_lap(ring.head)).then_some(cqe)
    }

    #[inline(always)]
    unsafe fn decode<const RECEIVE: bool>(cqe: *const u8) -> Entry {
        let source = u32::from_be(field(cqe, 24));
        Entry {
            qpn: u32::from_be(field(cqe, 56)) & 0xff_ffff,
            index: u16::from_be(field(cqe, 60)).into(),
            opcode: if RECEIVE { IBV_WC_RECV } else { mellanox::completed(field(cqe, 56)) },
            length: u32::from_be(field(cqe, 44)),
            immediate: field(cqe, 36),
            source: source & 0xff_ffff,
            flags: u32::from(RECEIVE && source >> 28 & 3 != 0),
            holds_data: field::<u8>(cqe, 63) & 4 != 0,
        }
    }

    #[inline(always)]
    unsafe fn scatter(cqe: *const u8, wqe: *const u8) {
        (u64::from_be(field(wqe, 8)) as *mut u8).copy_from_nonoverlapping(cqe, 32);
    }

    #[inline(always)]
    unsafe fn publish_consumed(cq: &FloorCq) {
        mellanox::publish_consumed(cq);
    }

    #[inline(always)]
    unsafe fn arm(cq: &FloorCq) {
        let request = cq.ring.head & 0xff_ffff;
        cq.ring.record.add(1).write_volatile(request.to_be());
        fence();
        cq.doorbell.cast::<u64>().write_volatile(join(request, cq.ring.number).to_be());
        fence();
    }

    unsafe extern "C" fn chain(srq: &Ring) {
        mellanox::chain(srq);
    }
}
