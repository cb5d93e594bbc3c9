//! The floor of ConnectX-3.

use crate::mellanox::{self, BLUEFLAME_BYTES, OPCODES};
use crate::memory::{Ring, Segment, each, fence, field, join, opaque, prefetch, push_block, to_device};
use crate::{Data, Entry, FloorCq, FloorQp, Format, LastWqe, PartialWqe, Request};
use ferroce_verbs_abi::*;

/// How far ahead of its position the NIC may fetch.
const PREFETCH_BYTES: u32 = 2048;

pub struct Mlx4;

/// Fills blocks with 60 bytes each, and their length words.
#[inline(always)]
unsafe fn write_whole_blocks(place: *mut u8, source: *const u8, count: u32) {
    #[inline(always)]
    unsafe fn write(place: *mut u8, source: *const u8, count: u32) {
        for index in (0..count as usize).map(opaque) {
            place.add(index * 64 + 4).copy_from_nonoverlapping(source.add(index * 60), 60);
            to_device();
            place.add(index * 64).cast::<u32>().write_volatile((60u32 | 1 << 31).to_be());
        }
    }
    #[cfg(target_arch = "x86_64")]
    if count > 4 && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn write_widely(place: *mut u8, source: *const u8, count: u32) {
            write(place, source, count);
        }
        return write_widely(place, source, count);
    }
    write(place, source, count);
}

/// Writes inline data at `start`, with a length word in each 64-byte block, and counts its segments. Its first block has
/// `room` for so many bytes.
#[inline(always)]
unsafe fn write_inline(start: *mut Segment, room: u32, source: *const u8, length: u32, mixed: bool) -> u32 {
    let header = |source, bytes: u32| {
        Segment::new(join(field(source, 0), (bytes | 1 << 31).to_be()), field(source, 4))
    };
    let (mut place, mut source, mut left) = (start, source, length);
    if !mixed && left <= 44 && room == 44 {
        // Copying the whole block saves a loop.
        (1..3).for_each(|index| field::<Segment>(source, index * 16 - 4).store(place.add(index)));
        to_device();
        header(source, left).store(place);
        return (left + 4).div_ceil(16);
    }
    if left > room {
        (1..room as usize / 16 + 1)
            .for_each(|index| field::<Segment>(source, index * 16 - 4).store(place.add(opaque(index))));
        to_device();
        header(source, room).store(place);
        (place, source, left) = (place.byte_add(room as usize + 4), source.add(room as usize), left - room);
    }
    if left > 60 {
        let whole = (left - 1) / 60;
        write_whole_blocks(place.cast(), source, whole);
        (place, source, left) =
            (place.add(4 * whole as usize), source.add(60 * whole as usize), left - 60 * whole);
    }
    let mut count = 1;
    while count * 16 < left as usize + 4 {
        field::<Segment>(source, count * 16 - 4).store(place.add(count));
        count = opaque(count + 1);
    }
    to_device();
    header(source, left).store(place);
    (place.offset_from_unsigned(start) + count) as u32
}

impl Format for Mlx4 {
    const DOORBELL: u64 = 0x14;
    const CQ_DOORBELL: u64 = 0x20;

    #[inline(always)]
    unsafe fn open<const TRANSPORT: u32>(qp: &FloorQp, start: u32, request: &Request) -> PartialWqe {
        let (ring, mut segments) = (&qp.send, 1);
        let first = ring.entry(start).cast::<Segment>();
        let mut put = |segment: Segment| {
            segment.store(first.add(segments as usize));
            segments += 1;
        };
        let (opcode, flags) = (OPCODES[request.opcode as usize % 8], mellanox::signaled(request, 0xc));
        if TRANSPORT == IBV_QPT_UD {
            qp.template[1..3].iter().copied().for_each(&mut put);
            let [destination, link] = qp.template[3].words();
            put(Segment::new(destination & !0xffff_ffff | u64::from(request.remote_qpn.to_be()), link));
        }
        segments +=
            mellanox::remote(request, |index, segment| segment.store(first.add((segments + index) as usize)));
        let owner = u32::from(ring.odd_lap(start)) << 31 | u32::from(opcode);
        PartialWqe {
            words: [join(owner, 0), join(flags, request.immediate().swap_bytes())],
            segments,
            start,
            first,
        }
    }

    #[inline(always)]
    unsafe fn close<const TRANSPORT: u32>(qp: &mut FloorQp, opened: PartialWqe, data: Data) -> LastWqe {
        let (PartialWqe { words: [head, tail], mut segments, start, first }, Data { pieces, .. }) =
            (opened, data);
        let (ring, next) = (&qp.send, first.add(segments as usize));
        if data.inline {
            segments += write_inline(
                next,
                60 - segments * 16 % 64,
                pieces[0].addr as _,
                pieces[0].length,
                data.mixed,
            );
        } else {
            each(pieces, |index, piece| mellanox::pointer(piece, data.scalar).store(next.add(index)));
            segments += pieces.len() as u32;
        }
        to_device();
        Segment::big(head | u64::from(segments), tail).store(first);
        if ring.shift > 6 {
            let ahead = ring.entry(start.wrapping_add((PREFETCH_BYTES >> ring.shift) + 1));
            // A mixed WQE has at most two blocks, and stamping both saves a branch.
            let (mut at, end) =
                (64, if data.mixed { 128 } else { usize::from(field::<u8>(ahead, 7) & 0x3f) * 16 });
            while at < end {
                ahead.add(at).cast::<u32>().write_volatile(!0);
                at = opaque(at + 64);
            }
        }
        qp.send.head = start.wrapping_add(1);
        let is_read = (head >> 32) as u8 == OPCODES[IBV_WR_RDMA_READ as usize];
        LastWqe { start, segments, pushed: data.inline || is_read }
    }

    #[inline(always)]
    unsafe fn ring(qp: &mut FloorQp, is_alone: bool, last: LastWqe) {
        let number = qp.verbs.qp_base.qp_num << 8;
        prefetch(qp.send.entry(qp.send.head));
        if is_alone && last.pushed && last.segments as usize * 16 <= BLUEFLAME_BYTES {
            let (register, first) = (qp.blueflame, qp.send.entry(last.start).cast::<Segment>());
            let [head, tail] = first.read().words();
            Segment::new(head | join((last.start & 0xffff) << 8, number).to_be(), tail).store(first);
            fence();
            for block in 0..last.segments.div_ceil(4) as usize {
                push_block(register.add(block * 64), first.add(block * 4));
            }
            fence();
            qp.blueflame = register.map_addr(|address| address ^ BLUEFLAME_BYTES);
        } else {
            to_device();
            qp.doorbell.cast::<u32>().write_volatile(number.to_be());
        }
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
        // A 64-byte entry has its contents in its second half.
        let cqe = ring.entry(ring.head).add((1 << ring.shift & 64) / 2).cast_const();
        ((cqe.add(31).read_volatile() & 0x80 != 0) == ring.odd_lap(ring.head)).then_some(cqe)
    }

    #[inline(always)]
    unsafe fn decode<const RECEIVE: bool>(cqe: *const u8) -> Entry {
        let source = u32::from_be(field(cqe, 8));
        Entry {
            qpn: u32::from_be(field(cqe, 0)) & 0xff_ffff,
            index: u16::from_be(field(cqe, 24)).into(),
            opcode: if RECEIVE { IBV_WC_RECV } else { mellanox::completed(field(cqe, 31)) },
            length: u32::from_be(field(cqe, 20)),
            immediate: field(cqe, 4),
            source: source & 0xff_ffff,
            flags: if RECEIVE { source >> 31 } else { 0 },
            holds_data: false,
        }
    }

    unsafe fn scatter(_: *const u8, _: *const u8) {}

    #[inline(always)]
    unsafe fn publish_consumed(cq: &FloorCq) {
        mellanox::publish_consumed(cq);
    }

    #[inline(always)]
    unsafe fn arm(cq: &FloorCq) {
        let (command, consumed) = (1 << 28 | 2 << 24, cq.ring.head & 0xff_ffff);
        cq.ring.record.add(1).write_volatile((command | consumed).to_be());
        to_device();
        cq.doorbell.cast::<u64>().write_volatile(join(command | cq.ring.number, consumed).to_be());
    }

    unsafe extern "C" fn chain(srq: &Ring) {
        mellanox::chain(srq);
    }
}
