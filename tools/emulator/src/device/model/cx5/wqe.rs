//! Reading WQEs.

use ferroce_kernel_abi::mlx5::*;
use zerocopy::FromZeros;

use crate::device::DmaRead;
use crate::device::model::connectx::{Segments, sge};
use crate::device::{Bind, Datagram, Malformed, Operation, Request, Sge, Wqe};
use crate::fabric::{Access, Cursor, Path, Qp, Ring, Transport};
use crate::{Few, Result, WqeBytes};

/// The QP number in the key of a window that belongs to no QP.
const NO_QP: u32 = LOW_24_BITS;

/// `count` blocks, at least one, from `counter` on, round the end of the ring.
#[inline(always)]
pub(super) fn read_blocks(ring: &Ring, memory: &dyn DmaRead, counter: u32, count: u32) -> Result<WqeBytes> {
    let mut bytes = WqeBytes::from_buf(memory.get(ring.entry(counter))?);
    for index in 1..count {
        bytes.extend_from_slice(&memory.get::<[u8; BLOCK_BYTES]>(ring.entry(counter.wrapping_add(index)))?);
    }
    Ok(bytes)
}

pub(super) fn next_send(qpn: u32, qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe> {
    let (ring, counter) = (&qp.send.ring, qp.send.cursor.consumer);
    let posted = qp.send.producer.wrapping_sub(counter);
    if posted == 0 {
        return None;
    }
    let control: Control = memory.get(ring.entry(counter)).ok()?;
    let length = (control.qpn_segments.get() & MOST_SEGMENTS) as usize * SEGMENT_BYTES;
    let blocks = (length.div_ceil(BLOCK_BYTES) as u32).clamp(1, posted);
    let mut bytes = read_blocks(ring, memory, counter, blocks).ok()?;
    bytes.truncate(length.max(SEGMENT_BYTES));
    let request =
        check_control(&control, qpn, counter, bytes.len()).and_then(|()| decode(&control, qpn, qp, &bytes));
    let next = Cursor { consumer: counter.wrapping_add(blocks), link: 0 };
    Some(Wqe { next, opcode: control.opcode, bytes, request })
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

fn decode(control: &Control, qpn: u32, qp: &Qp, bytes: &[u8]) -> Result<Request, Malformed> {
    let mut segments = Segments { bytes, at: SEGMENT_BYTES };
    let (mut xrc_srq, mut datagram) = (0, None);
    match qp.transport {
        _ if matches!(control.opcode, opcode::NOP | opcode::UMR) => {}
        Transport::XrcSend => xrc_srq = segments.take::<XrcTarget>("XrcTarget")?.srq_number.get(),
        Transport::Ud => datagram = Some(destination(segments.take("AddressVector")?)?),
        _ => {}
    }
    let immediate = control.immediate.get();
    let operation = match control.opcode {
        opcode::UMR => change_key(&mut segments, qpn, immediate)?,
        other => segments.operation(other, immediate)?,
    };
    let mut data = Few::new();
    if !matches!(control.opcode, opcode::NOP | opcode::UMR) {
        segments.data(&mut data)?;
    }
    Ok(Request {
        operation,
        signaled: control.flags & control::SIGNALED != 0,
        solicited: control.flags & control::SOLICITED != 0,
        data,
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
