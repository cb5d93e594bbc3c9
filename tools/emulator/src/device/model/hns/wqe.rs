//! Reading WQEs.

use ferroce_kernel_abi::hns::{self, *};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{Hip, QpContext, SrqContext, extend};
use crate::device::DmaRead;
use crate::device::model::ReceiveQueue;
use crate::device::{
    Atomic, DataSegment, Datagram, ImmOrInvalidate, Malformed, Operation, Receive, Remote, Request, Sge, Wqe,
};
use crate::fabric::{Cursor, Path, Qp, QpState, Transport, mtu_bytes};
use crate::{Few, Result, WqeBytes};

pub(super) fn next_send(chip: &Hip, qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe> {
    let (ring, counter, context) = (&qp.send.ring, qp.send.cursor.consumer, qp.nic.get::<QpContext>());
    let is_rung = qp.send.producer.wrapping_sub(counter) as i32 > 0;
    let reads_ahead = context.flags & HNS_ROCE_QP_CAP_OWNER_DB != 0 && qp.state == QpState::ReadyToSend;
    if !is_rung && !reads_ahead {
        return None;
    }
    let owner = if ring.odd_lap(counter) { 0 } else { control::OWNER };
    if !is_rung && memory.get::<u32>(ring.entry(counter)).ok()? & control::OWNER != owner {
        return None;
    }
    let (header, tail): (ConnectedWqe, [u8; 32]) =
        (memory.get(ring.entry(counter)).ok()?, memory.get(ring.entry(counter) + 32).ok()?);
    let mut bytes = WqeBytes::from_slice(header.as_bytes());
    bytes.extend_from_slice(&tail);
    let (extended, first) = (context.extended(), header.first_extended & LOW_24_BITS);
    let count = extended_entries(qp.transport, &header);
    for index in 0..count.min(extended.entries) {
        bytes.extend_from_slice(memory.get::<hns::Sge>(extended.entry(first + index)).ok()?.as_bytes());
    }
    let request =
        Malformed::expect("control (owner bit)", header.control & control::OWNER, owner).and_then(|()| {
            if count > 0 && (count > extended.entries || first >= extended.entries) {
                let problem =
                    format!("is {first}, with {count} entries of a ring that has {}", extended.entries);
                return Err(Malformed::new("first_extended", problem));
            }
            if header.first_extended & INLINE_EXTENDED != 0 && header.length > chip.max_inline {
                let problem = format!("is {}, and the NIC inlines {} bytes", header.length, chip.max_inline);
                return Err(Malformed::new("length", problem));
            }
            decode(qp, &header, &bytes)
        });
    let next = Cursor { consumer: counter.wrapping_add(1), link: 0 };
    Some(Wqe { next, opcode: (header.control & opcode::MASK) as u8, bytes, request })
}

/// How many entries of the extended SGE ring a WQE has. Both kinds of WQE have these fields in the same places.
fn extended_entries(transport: Transport, header: &ConnectedWqe) -> u32 {
    let sges = header.sges_srq >> 24;
    match (header.control & control::INLINE != 0, header.first_extended & INLINE_EXTENDED != 0) {
        (true, true) => sges,
        (true, false) => 0,
        _ if transport == Transport::Ud => sges,
        _ => sges.saturating_sub(SGES_IN_WQE),
    }
}

fn buffer(sge: hns::Sge) -> Sge {
    Sge { address: sge.address, length: sge.length.into(), key: sge.lkey }
}

fn sges(bytes: &[u8]) -> impl Iterator<Item = hns::Sge> {
    bytes.chunks(SGE_BYTES as usize).flat_map(hns::Sge::read_from_bytes)
}

/// The data of a WQE, whose `bytes` go on with its entries of the extended SGE ring.
fn data(qp: &Qp, header: &ConnectedWqe, bytes: &[u8]) -> Result<Few<DataSegment>, Malformed> {
    let (is_datagram, count) = (qp.transport == Transport::Ud, header.sges_srq >> 24);
    let (in_wqe, extended) = (&bytes[size_of::<ConnectedWqe>()..], &bytes[WQE_BYTES as usize..]);
    if header.control & control::INLINE == 0 {
        let list: Few<_> = sges(if is_datagram { extended } else { in_wqe }).take(count as usize).collect();
        if count > qp.nic.get::<QpContext>().most_sges || list.iter().any(|sge| sge.length == 0) {
            return Err(Malformed::new(
                "count of SGEs",
                format!("is {count}: more than the QP has, or one is empty"),
            ));
        }
        Malformed::expect(
            "length",
            u64::from(header.length),
            list.iter().map(|sge| u64::from(sge.length)).sum(),
        )?;
        return Ok(list.into_iter().map(buffer).map(DataSegment::Pointer).collect());
    }
    let from = |start: usize| start..bytes.len();
    let (length, places) = if header.first_extended & INLINE_EXTENDED != 0 {
        Malformed::expect("count of SGEs", count, header.length.div_ceil(SGE_BYTES))?;
        (header.length, &[from(WQE_BYTES as usize)][..])
    } else if is_datagram {
        (header.length & 0xffff, &[6..8, 15..19, 20..22][..])
    } else {
        (header.length, &[from(size_of::<ConnectedWqe>())][..])
    };
    let (mut pieces, mut left) = (Few::new(), length as usize);
    for place in places {
        let share = left.min(place.len());
        pieces.push(DataSegment::Inline(place.start..place.start + share));
        left -= share;
    }
    if left != 0 || !is_datagram && u64::from(length) > mtu_bytes(qp.attributes.path_mtu) {
        let problem = format!("is {length}: more inline data than its place or a packet has");
        return Err(Malformed::new("length", problem));
    }
    Ok(pieces)
}

fn decode(qp: &Qp, header: &ConnectedWqe, bytes: &[u8]) -> Result<Request, Malformed> {
    let (remote, immediate) =
        (Remote { address: header.remote_address, rkey: header.rkey }, header.immediate);
    let operation = match header.control & opcode::MASK {
        opcode::SEND => Operation::Send(ImmOrInvalidate::None),
        opcode::SEND_IMMEDIATE => Operation::Send(ImmOrInvalidate::Immediate(immediate)),
        opcode::SEND_INVALIDATE => Operation::Send(ImmOrInvalidate::Invalidate(immediate)),
        opcode::WRITE => Operation::Write(remote, ImmOrInvalidate::None),
        opcode::WRITE_IMMEDIATE => Operation::Write(remote, ImmOrInvalidate::Immediate(immediate)),
        opcode::READ => Operation::Read(remote),
        atomic @ (opcode::COMPARE_SWAP | opcode::FETCH_ADD) => {
            Malformed::expect("count of SGEs of an atomic", header.sges_srq >> 24, 1)?;
            let AtomicOperands { swap_or_add: swap, compare } = layout(&bytes[48..]);
            let adds = atomic == opcode::FETCH_ADD;
            Operation::Atomic(
                remote,
                if adds { Atomic::FetchAdd(swap) } else { Atomic::CompareSwap { compare, swap } },
            )
        }
        other => {
            return Err(Malformed::new(
                "control (opcode)",
                format!("is {other:#x}, which the NIC does not have"),
            ));
        }
    };
    Ok(Request {
        operation,
        signaled: header.control & control::SIGNALED != 0 || qp.attributes.sq_sig_all != 0,
        solicited: header.control & control::SOLICITED != 0,
        data: data(qp, header, bytes)?,
        datagram: (qp.transport == Transport::Ud).then(|| destination(&layout(bytes))),
        xrc_srq: header.sges_srq & LOW_24_BITS,
    })
}

fn layout<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).map_or_else(|_| T::new_zeroed(), |(layout, _)| layout)
}

fn destination(wqe: &DatagramWqe) -> Datagram {
    let path = Path {
        global: true,
        source_index: wqe.gid_index as u8,
        destination: wqe.remote_gid,
        destination_mac: wqe.remote_mac,
        service_level: (wqe.level_flow >> 20) as u8 & 0xf,
        traffic_class: wqe.traffic_class,
        hop_limit: wqe.hop_limit,
        flow_label: wqe.level_flow & 0xf_ffff,
        ..Path::new_zeroed()
    };
    Datagram { path, qpn: wqe.remote_qpn & LOW_24_BITS, qkey: wqe.qkey }
}

pub(super) fn next_receive(
    chip: &Hip,
    source: ReceiveQueue,
    memory: &dyn DmaRead,
) -> Result<Option<Receive>> {
    let queue = match source {
        ReceiveQueue::Own(qp) => &qp.receive,
        ReceiveQueue::Shared(srq) => &srq.queue,
    };
    let (consumer, entries) = (queue.cursor.consumer, queue.ring.entries);
    let end = if queue.record == 0 { queue.producer } else { extend(consumer, memory.get(queue.record)?) };
    let Some(remaining) = end.wrapping_sub(consumer).checked_sub(1) else { return Ok(None) };
    let index = match source {
        ReceiveQueue::Own(_) => consumer & (entries - 1),
        ReceiveQueue::Shared(srq) => memory.get(SrqContext::order(srq).entry(consumer))?,
    };
    let mut bytes = WqeBytes::from_elem(0, queue.ring.stride as usize);
    memory.read(queue.ring.entry(index), &mut bytes)?;
    // hip08 reads up to a marker. hip09 reads all of the WQE, and passes over empty SGEs.
    let marker =
        sges(&bytes).position(|sge| sge.length == END_OF_LIST && sge.lkey == 0).filter(|_| chip.is_hip08());
    let scatter = if remaining >= entries {
        Err(Malformed::new("count of receives", format!("is {:#x}: more than a ring ahead", end & 0xffff)))
    } else if index >= entries {
        Err(Malformed::new("slot number", format!("is {index}, in an SRQ of {entries}")))
    } else if chip.is_hip08() && marker.is_none() && sges(&bytes).any(|sge| sge.length == 0) {
        Err(Malformed::new("Sge.length", "is 0, in a list that does not end with its marker"))
    } else {
        Ok(sges(&bytes)
            .take(marker.unwrap_or(usize::MAX))
            .filter(|sge| sge.length != 0)
            .map(buffer)
            .collect())
    };
    bytes.truncate(marker.map_or(usize::MAX, |position| (position + 1) * SGE_BYTES as usize));
    Ok(Some(Receive {
        index,
        next: Cursor { consumer: consumer.wrapping_add(1), link: 0 },
        remaining,
        bytes,
        scatter,
    }))
}
