//! The floor of hip08 and hip09.

use crate::memory::{Ring, Segment, each, field, join, opaque, prefetch, push_block, to_device};
use crate::{Data, Entry, FloorCq, FloorQp, Format, LastWqe, PartialWqe, Request};
use ferroce_verbs_abi::*;

/// The hardware's opcode for each `IBV_WR_*` value.
const OPCODES: [u8; 8] = [3, 4, 0, 2, 5, 6, 7, 0];
/// The `IBV_WC_*` value for each hardware opcode.
const COMPLETED: [u8; 8] = [0, 0, 0, 1, 1, 2, 3, 4];

pub struct Hns;

#[inline(always)]
unsafe fn pointer(piece: &ibv_sge, scalar: bool) -> Segment {
    if scalar {
        return Segment::new(join(piece.lkey, piece.length), piece.addr);
    }
    let [address, length_key] = field::<Segment>((&raw const *piece).cast(), 0).words();
    Segment::new(length_key, address)
}

#[inline(always)]
unsafe fn doorbell(register: *mut u8, command: u32, tag: u32, parameter: u32) {
    register.cast::<u64>().write_volatile(join(parameter, command << 24 | tag));
}

impl Format for Hns {
    const DOORBELL: u64 = 0x230;
    const CQ_DOORBELL: u64 = 0x230;

    #[inline(always)]
    unsafe fn open<const TRANSPORT: u32>(qp: &FloorQp, start: u32, request: &Request) -> PartialWqe {
        let first_extra = qp.extra.head & qp.extra.mask;
        let (wqe, is_odd) = (qp.send.segment(start, 0), qp.send.odd_lap(start));
        // With mixed opcodes it is written unconditionally, to save a branch. Any data then overwrites it.
        if request.mixed || matches!(request.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
        {
            let (first, second) = request.operands();
            Segment::new(first, second).store(wqe.add(3));
        }
        let mut pdn = 0;
        if TRANSPORT == IBV_QPT_UD {
            let [port, qkey] = qp.template[1].words();
            pdn = (qp.template[0].words()[1] >> 32) as u32 & 0xff_ffff;
            Segment::new(port & !0xffff_ffff | u64::from(first_extra), join(request.remote_qpn, qkey as u32))
                .store(wqe.add(1));
            (2..4).for_each(|index| qp.template[index].store(wqe.add(index)));
        } else {
            let is_send = request.opcode | 1 == IBV_WR_SEND_WITH_IMM;
            let mask = u64::from(is_send).wrapping_sub(1);
            Segment::new(join(request.rkey & mask as u32, first_extra), request.address & mask)
                .store(wqe.add(1));
        }
        let word = request.immediate().swap_bytes();
        let flags = u32::from(OPCODES[request.opcode as usize % 8])
            | (request.flags & IBV_SEND_SIGNALED) << 7
            | u32::from(!is_odd) << 7;
        PartialWqe { words: [flags.into(), join(pdn, word)], segments: 4, start, first: wqe }
    }

    #[inline(always)]
    unsafe fn close<const TRANSPORT: u32>(qp: &mut FloorQp, opened: PartialWqe, data: Data) -> LastWqe {
        let (PartialWqe { words: [mut head, tail], start, first: wqe, .. }, Data { pieces, .. }) =
            (opened, data);
        let (extra, mut count, mut length) = (&mut qp.extra, pieces.len() as u32, 0);
        if data.inline {
            let source = pieces[0].addr as *const u8;
            (length, head) = (pieces[0].length, head | 1 << 12);
            if length <= 32 {
                (0..2).for_each(|index| field::<Segment>(source, index * 16).store(wqe.add(2 + index)));
            } else {
                let [first_extra, address] = wqe.add(1).read().words();
                Segment::new(first_extra | 1 << 31, address).store(wqe.add(1));
                count = length.div_ceil(16);
                extra.copy_in(extra.head.wrapping_mul(16), source, count);
                extra.head = extra.head.wrapping_add(count);
            }
        } else {
            let (near, far) = pieces.split_at(pieces.len().min(if TRANSPORT == IBV_QPT_UD { 0 } else { 2 }));
            for (index, piece) in near.iter().enumerate() {
                pointer(piece, data.scalar).store(wqe.add(2 + index));
                length += piece.length;
            }
            if !far.is_empty() {
                let (first, place) = (extra.head, extra.places());
                extra.head = first.wrapping_add(far.len() as u32);
                each(far, |index, piece| {
                    pointer(piece, data.scalar).store(place(first.wrapping_add(index as u32)));
                    length += piece.length;
                });
            }
        }
        to_device();
        Segment::new(head | join(length, 0), tail | join(count << 24, 0)).store(wqe);
        qp.send.head = start.wrapping_add(1);
        LastWqe { start, segments: 4, pushed: true }
    }

    #[inline(always)]
    unsafe fn ring(qp: &mut FloorQp, is_alone: bool, last: LastWqe) {
        let head = qp.send.head & 0xffff;
        to_device();
        if is_alone && !qp.blueflame.is_null() {
            let wqe = qp.send.segment(last.start, 0);
            let [first, second] = wqe.read().words();
            Segment::new(first | u64::from(1 << 31 | head << 15), second).store(wqe);
            push_block(qp.blueflame, wqe);
        } else {
            doorbell(qp.doorbell, 0, qp.verbs.qp_base.qp_num, head);
        }
        qp.send.record.write_volatile(head);
        prefetch(qp.send.segment(head, 0));
    }

    #[inline(always)]
    unsafe fn receive<const SRQ: bool>(qp: &FloorQp, head: u32, pieces: &[ibv_sge]) {
        let ring = &qp.receive;
        let list = ring.entry(head).cast::<Segment>();
        each(pieces, |index, piece| pointer(piece, false).store(list.add(index)));
        let room = (1 << ring.shift) / 16;
        // hip08, which has the short CQEs, ends a list with a marker. hip09 reads all of it.
        if qp.layout.completions[0].entry_bytes == 32 {
            Segment::new(1 << 31, 0).store(list.add(pieces.len()));
        } else {
            (pieces.len()..room).for_each(|index| {
                Segment::default().store(list.add(if pieces.len() > 1 { opaque(index) } else { index }))
            });
        }
        if SRQ {
            qp.extra.entry(head).cast::<u32>().write(head & ring.mask);
        }
    }

    #[inline(always)]
    unsafe fn publish_receives<const SRQ: bool>(qp: &mut FloorQp) {
        let ring = &qp.receive;
        prefetch(ring.entry(ring.head));
        to_device();
        if SRQ && ring.record.is_null() {
            doorbell(
                (qp.layout.completions[0].doorbell + Self::DOORBELL) as *mut u8,
                2,
                ring.number,
                ring.head & 0xffff,
            );
        } else {
            ring.record.write_volatile(ring.head & 0xffff);
        }
    }

    #[inline(always)]
    unsafe fn peek(ring: &Ring) -> Option<*const u8> {
        let cqe = ring.entry(ring.head).cast_const();
        ((cqe.read_volatile() & 0x80 != 0) != ring.odd_lap(ring.head)).then_some(cqe)
    }

    #[inline(always)]
    unsafe fn decode<const RECEIVE: bool>(cqe: *const u8) -> Entry {
        let source: u32 = field(cqe, 28);
        Entry {
            qpn: field::<u32>(cqe, 12) & 0xff_ffff,
            index: field::<u16>(cqe, 2).into(),
            opcode: if RECEIVE {
                IBV_WC_RECV
            } else {
                COMPLETED[usize::from(field::<u8>(cqe, 0) & 7)].into()
            },
            length: field(cqe, 16),
            immediate: field::<u32>(cqe, 4).swap_bytes(),
            source: source & 0xff_ffff,
            flags: if RECEIVE { source >> 30 & 1 } else { 0 },
            holds_data: field::<u8>(cqe, 11) & 3 != 0,
        }
    }

    #[inline(always)]
    unsafe fn scatter(cqe: *const u8, wqe: *const u8) {
        field::<*mut u8>(wqe, 8).copy_from_nonoverlapping(cqe.add(32), 32);
    }

    #[inline(always)]
    unsafe fn publish_consumed(cq: &FloorCq) {
        cq.ring.record.write_volatile(cq.ring.head & 0xff_ffff);
    }

    #[inline(always)]
    unsafe fn arm(cq: &FloorCq) {
        doorbell(cq.doorbell, 4, cq.ring.number, 1 << 25 | cq.ring.head & (cq.ring.mask << 1 | 1));
    }
}
