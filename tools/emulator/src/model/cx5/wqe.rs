//! Reading WQEs.

use ferroce_kernel_abi::mlx5::*;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{LOW_24_BITS, QueueContext};
use crate::Result;
use crate::engine::{
    Atomic, Bind, Datagram, Extra, Malformed, Operation, Piece, Receive, Remote, Request, Sge, Wqe,
};
use crate::fabric::{Access, Cursor, Path, Qp, Ring, Transport};
use crate::memory::Memory;
use crate::model::ReceiveQueue;

/// The QP number in the key of a window that belongs to no QP.
const NO_QP: u32 = LOW_24_BITS;

/// `count` blocks from `counter` on, round the end of the ring.
pub(super) fn read_blocks(ring: &Ring, memory: &Memory, counter: u32, count: u32) -> Result<Vec<u8>> {
    let mut bytes = vec![0; count as usize * BLOCK_BYTES];
    let blocks = (0..).zip(bytes.chunks_mut(BLOCK_BYTES));
    let mut parts: Vec<_> =
        blocks.map(|(index, block)| (ring.entry(counter.wrapping_add(index)), block)).collect();
    memory.read_in_order(&mut parts)?;
    Ok(bytes)
}

pub(super) fn next_send(qpn: u32, qp: &Qp, memory: &Memory) -> Result<Option<Wqe>> {
    let (ring, counter) = (&qp.send.ring, qp.send.cursor.taken);
    let posted = qp.send.rung.wrapping_sub(counter);
    if posted == 0 {
        return Ok(None);
    }
    let control: Control = memory.get(ring.entry(counter))?;
    let length = (control.qpn_segments.get() & 0x3f) as usize * SEGMENT_BYTES;
    let blocks = (length.div_ceil(BLOCK_BYTES) as u32).clamp(1, posted);
    let mut bytes = read_blocks(ring, memory, counter, blocks)?;
    bytes.truncate(length.max(SEGMENT_BYTES));
    let request =
        check_control(&control, qpn, counter, bytes.len()).and_then(|()| decode(&control, qpn, qp, &bytes));
    let next = Cursor { taken: counter.wrapping_add(blocks), link: 0 };
    Ok(Some(Wqe { next, opcode: control.opcode, bytes, request }))
}

fn check_control(control: &Control, qpn: u32, counter: u32, posted_bytes: usize) -> Result<(), Malformed> {
    /// The fence mode, the completion mode and the solicited bit.
    const KNOWN_FLAGS: u8 = 0xe0 | 0x0c | control::SOLICITED;
    Malformed::expect("Control.index", control.index.get(), counter as u16)?;
    Malformed::expect("Control.qpn_segments (QP number)", control.qpn_segments.get() >> 8, qpn)?;
    Malformed::expect("Control.opcode_modifier", control.opcode_modifier, 0)?;
    Malformed::expect("Control.stream", control.stream.get(), 0)?;
    Malformed::expect("Control.flags", control.flags, control.flags & KNOWN_FLAGS)?;
    let segments = control.qpn_segments.get() as u8;
    if usize::from(segments) * SEGMENT_BYTES != posted_bytes {
        let problem = format!("is {segments}, but {} are posted", posted_bytes / SEGMENT_BYTES);
        return Err(Malformed::new("Control.qpn_segments (segment count)", problem));
    }
    Ok(())
}

/// The part of a WQE that has not been read yet.
struct Segments<'a>(&'a [u8]);

impl Segments<'_> {
    fn take<T: FromBytes>(&mut self, name: &'static str) -> Result<T, Malformed> {
        let (segment, rest) =
            T::read_from_prefix(self.0).map_err(|_| Malformed::new(name, "lies beyond the WQE's size"))?;
        self.0 = rest;
        Ok(segment)
    }

    fn remote(&mut self) -> Result<Remote, Malformed> {
        let segment: RemoteAddress = self.take("RemoteAddress")?;
        Malformed::expect("RemoteAddress.reserved", segment.reserved.get(), 0)?;
        Ok(Remote { address: segment.address.get(), rkey: segment.rkey.get() })
    }

    fn data(mut self) -> Result<Vec<Piece>, Malformed> {
        let mut pieces = Vec::new();
        while let Ok((word, after)) = U32::read_from_prefix(self.0) {
            if word.get() & INLINE_DATA == 0 {
                pieces.push(Piece::Pointer(sge(self.take("DataPointer")?)));
                continue;
            }
            let length = (word.get() & !INLINE_DATA) as usize;
            let beyond =
                || Malformed::new("inline length", format!("is {length}, which is beyond the WQE's size"));
            pieces.push(Piece::Inline(after.get(..length).ok_or_else(beyond)?.to_vec()));
            self.0 = &self.0[(4 + length).next_multiple_of(SEGMENT_BYTES)..];
        }
        Ok(pieces)
    }
}

/// A length of 0 stands for 2 GiB, which is why providers leave empty SGEs out.
fn sge(pointer: DataPointer) -> Sge {
    let length = if pointer.length.get() == 0 { 1 << 31 } else { pointer.length.get().into() };
    Sge { address: pointer.address.get(), length, key: pointer.lkey.get() }
}

fn decode(control: &Control, qpn: u32, qp: &Qp, bytes: &[u8]) -> Result<Request, Malformed> {
    let mut segments = Segments(&bytes[SEGMENT_BYTES..]);
    let (mut xrc_srq, mut datagram) = (0, None);
    match qp.transport {
        _ if matches!(control.opcode, opcode::NOP | opcode::UMR) => {}
        Transport::XrcSend => xrc_srq = segments.take::<XrcTarget>("XrcTarget")?.srq_number.get(),
        Transport::Ud => datagram = Some(destination(segments.take("AddressVector")?)?),
        _ => {}
    }
    let immediate = control.immediate.get();
    let operation = match control.opcode {
        opcode::NOP => Operation::Nop,
        opcode::SEND => Operation::Send(Extra::None),
        opcode::SEND_IMMEDIATE => Operation::Send(Extra::Immediate(immediate)),
        opcode::SEND_INVALIDATE => Operation::Send(Extra::Invalidate(immediate)),
        opcode::WRITE => Operation::Write(segments.remote()?, Extra::None),
        opcode::WRITE_IMMEDIATE => Operation::Write(segments.remote()?, Extra::Immediate(immediate)),
        opcode::READ => Operation::Read(segments.remote()?),
        opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
            let (remote, operands) = (segments.remote()?, segments.take::<AtomicOperands>("AtomicOperands")?);
            let (swap, compare) = (operands.swap_or_add.get(), operands.compare.get());
            let adding = control.opcode == opcode::FETCH_ADD;
            Operation::Atomic(
                remote,
                if adding { Atomic::FetchAdd(swap) } else { Atomic::CompareSwap { compare, swap } },
            )
        }
        opcode::UMR => change_key(&mut segments, qpn, immediate)?,
        other => {
            return Err(Malformed::new(
                "Control.opcode",
                format!("is {other:#x}, which the NIC does not have"),
            ));
        }
    };
    Ok(Request {
        operation,
        signaled: control.flags & control::SIGNALED != 0,
        solicited: control.flags & control::SOLICITED != 0,
        data: if matches!(control.opcode, opcode::NOP | opcode::UMR) {
            Vec::new()
        } else {
            segments.data()?
        },
        datagram,
        xrc_srq,
    })
}

fn destination(vector: AddressVector) -> Result<Datagram, Malformed> {
    if vector.remote_qpn.get() & EXTENDED_AV == 0 {
        return Err(Malformed::new("AddressVector.remote_qpn", "lacks the bit of a 48-byte vector"));
    }
    let route = vector.grh_gid_flow.get();
    let path = Path {
        global: route & AV_HAS_GRH != 0,
        source_index: (route >> AV_GID_INDEX_SHIFT) as u8,
        destination: vector.remote_gid,
        destination_lid: vector.remote_lid.get(),
        destination_mac: vector.remote_mac,
        // Only a RoCE vector has a MAC.
        service_level: (vector.rate_level & 0xf) >> u8::from(vector.remote_mac != [0; 6]),
        traffic_class: vector.traffic_class,
        hop_limit: vector.hop_limit,
        flow_label: route & 0xf_ffff,
        ..Path::new_zeroed()
    };
    Ok(Datagram { path, qpn: vector.remote_qpn.get() & LOW_24_BITS, qkey: vector.qkey.get() })
}

/// A UMR request, as far as memory windows use it.
fn change_key(segments: &mut Segments, qpn: u32, window: u32) -> Result<Operation, Malformed> {
    const RIGHTS: [(u8, Access); 4] = [
        (umr::ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
        (umr::ACCESS_REMOTE_READ, Access::REMOTE_READ),
        (umr::ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
        (umr::ACCESS_ATOMIC, Access::REMOTE_ATOMIC),
    ];
    const BINDING: u64 = umr::MASK_LENGTH
        | umr::MASK_START
        | umr::MASK_LOCAL_WRITE
        | umr::MASK_REMOTE_READ
        | umr::MASK_REMOTE_WRITE
        | umr::MASK_ATOMIC;
    let (control, key): (UmrControl, MemoryKeyContext) =
        (segments.take("UmrControl")?, segments.take("MemoryKeyContext")?);
    let (mask, freeing) = (control.mask.get(), key.free & umr::FREE != 0);
    let type2 = mask & umr::MASK_QPN != 0;
    let expected = umr::MASK_FREE | umr::MASK_KEY | mask & umr::MASK_QPN | if freeing { 0 } else { BINDING };
    Malformed::expect("UmrControl.mask", mask, expected)?;
    Malformed::expect("UmrControl.flags", control.flags, control.flags | umr::INLINE)?;
    Malformed::expect(
        "MemoryKeyContext.qpn_key",
        key.qpn_key.get() >> 8,
        if type2 && !freeing { qpn } else { NO_QP },
    )?;
    if freeing && type2 {
        return Ok(Operation::Invalidate(window));
    }
    let mut region = Sge { address: 0, length: 0, key: 0 };
    if !freeing {
        // The translation is padded to a whole block.
        Malformed::expect("UmrControl.translation_segments", control.translation_segments.get(), 4)?;
        region = sge(segments.take::<[DataPointer; 4]>("translation")?[0]);
        Malformed::expect("MemoryKeyContext.length", key.length.get(), region.length)?;
    }
    let access = RIGHTS.iter().filter(|(bit, _)| key.access & bit != 0).map(|(_, right)| *right).collect();
    Ok(Operation::Bind(Bind {
        window,
        tag: key.qpn_key.get() as u8,
        type2,
        access,
        start: key.start.get(),
        region,
    }))
}

pub(super) fn next_receive(source: ReceiveQueue, memory: &Memory) -> Result<Option<Receive>> {
    let (queue, linked, signed) = match source {
        ReceiveQueue::Own(qp) => {
            (&qp.receive, false, qp.nic.get::<QueueContext>().flags & MLX5_QP_FLAG_SIGNATURE != 0)
        }
        ReceiveQueue::Shared(srq) => (&srq.queue, true, false),
    };
    let Cursor { taken, link } = queue.cursor;
    let index = if linked { link } else { taken };
    let (mut counter, mut bytes) = (U32::ZERO, vec![0; queue.ring.stride as usize]);
    let record = queue.record + 4 * RECORD_RECEIVE as u64;
    memory.read_in_order(&mut [(record, counter.as_mut_bytes()), (queue.ring.entry(index), &mut bytes)])?;
    let posted = u32::from((counter.get() as u16).wrapping_sub(taken as u16));
    if posted == 0 {
        return Ok(None);
    }
    let link = SrqLink::read_from_prefix(&bytes)
        .ok()
        .filter(|_| linked)
        .map_or(0, |(first, _)| first.next.get().into());
    let pointers =
        bytes.chunks(SEGMENT_BYTES).skip((linked || signed).into()).flat_map(DataPointer::read_from_bytes);
    let scatter = if posted > queue.ring.entries {
        Err(Malformed::new("receive record", format!("is {:#x}: more than a ring ahead", counter.get())))
    } else if link >= queue.ring.entries {
        Err(Malformed::new("SrqLink.next", format!("is {link}, in a ring of {}", queue.ring.entries)))
    } else {
        Ok(pointers.take_while(|pointer| pointer.lkey.get() != TERMINATOR_LKEY).map(sge).collect())
    };
    let next = Cursor { taken: taken.wrapping_add(1), link };
    Ok(Some(Receive { index, next, remaining: posted - 1, bytes, scatter }))
}
