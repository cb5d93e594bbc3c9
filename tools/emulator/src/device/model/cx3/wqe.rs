//! Reading send WQEs.

use std::ops::Range;

use ferroce_kernel_abi::mlx4::*;
use zerocopy::FromZeros;

use super::QpContext;
use crate::device::DmaRead;
use crate::device::model::connectx::Segments;
use crate::device::{Bind, DataSegment, Datagram, Malformed, Operation, Request, Sge, Wqe};
use crate::fabric::{Access, Cursor, Path, Qp, Transport};
use crate::{Few, Result, WqeBytes};

pub(super) fn next_send(qp: &Qp, memory: &dyn DmaRead) -> Option<Wqe> {
    let (ring, counter) = (&qp.send.ring, qp.send.cursor.consumer);
    if counter == qp.send.producer {
        return None;
    }
    let control: Control = memory.get(ring.entry(counter)).ok()?;
    let length = (control.qpn_segments.get() & MOST_SEGMENTS) as usize * SEGMENT_BYTES;
    let mut bytes = WqeBytes::from_elem(0, length.clamp(SEGMENT_BYTES, ring.stride as usize));
    memory.read(ring.entry(counter), &mut bytes).ok()?;
    let request =
        check_control(&control, qp, length == bytes.len()).and_then(|()| decode(&control, qp, &bytes));
    let next = Cursor { consumer: counter.wrapping_add(1), link: 0 };
    Some(Wqe { next, opcode: control.opcode, bytes, request })
}

/// The index and the QP number count only in a BlueFlame copy.
fn check_control(control: &Control, qp: &Qp, fits: bool) -> Result<(), Malformed> {
    let srq = if qp.transport == Transport::XrcSend { !0xff } else { 0 };
    let known = control::SIGNALED | control::SOLICITED | control::STRONG_ORDER | srq;
    Malformed::expect("Control.srq_flags", control.srq_flags.get(), control.srq_flags.get() & known)?;
    Malformed::expect("Control.owner", control.owner, control.owner & OWNER)?;
    if !fits {
        let problem = format!(
            "is {}, in a slot of {} bytes",
            control.qpn_segments.get() & MOST_SEGMENTS,
            qp.send.ring.stride
        );
        return Err(Malformed::new("Control.qpn_segments (segment count)", problem));
    }
    Ok(())
}

fn decode(control: &Control, qp: &Qp, bytes: &[u8]) -> Result<Request, Malformed> {
    // Block by block, because no segment may cross the end of one.
    let block = |at: usize| Segments { bytes: &bytes[..bytes.len().min(at + BLOCK_BYTES)], at };
    let mut segments = Segments { at: SEGMENT_BYTES, ..block(0) };
    let addressed = qp.transport == Transport::Ud && control.opcode != opcode::NOP;
    let datagram = addressed.then(|| destination(segments.take("AddressVector")?, qp)).transpose()?;
    let flags = control.srq_flags.get();
    let operation = match control.opcode {
        opcode::BIND => binding(segments.take("BindWindow")?)?,
        opcode::LOCAL_INVALIDATE => {
            Operation::Invalidate(segments.take::<LocalInvalidate>("LocalInvalidate")?.key.get())
        }
        other => segments.operation(other, control.immediate.get())?,
    };
    let mut data = Few::new();
    if !matches!(operation, Operation::Nop | Operation::Bind(_) | Operation::Invalidate(_)) {
        segments.data(&mut data)?;
        for at in (BLOCK_BYTES..bytes.len()).step_by(BLOCK_BYTES) {
            if bytes[at..].starts_with(&STAMP.to_be_bytes()) {
                return Err(Malformed::new("stamp", "is still in a WQE that has its owner bit"));
            }
            block(at).data(&mut data)?;
        }
    }
    // An inline segment of no bytes is how an empty SGE is written, also in a read.
    data.retain(|piece| !matches!(piece, DataSegment::Inline(range) if Range::is_empty(range)));
    let (signaled, solicited) = (flags & control::SIGNALED != 0, flags & control::SOLICITED != 0);
    Ok(Request { operation, signaled, solicited, data, datagram, xrc_srq: flags >> 8 })
}

fn destination(vector: AddressVector, qp: &Qp) -> Result<Datagram, Malformed> {
    let own = u32::from(qp.attributes.port_num) << 24 | qp.pd;
    Malformed::expect("AddressVector.port_pd", vector.port_pd.get() & !AV_HAS_VLAN, own)?;
    let route = vector.level_class_flow.get();
    let path = Path {
        global: vector.grh_path_bits & AV_HAS_GRH != 0,
        source_index: vector.gid_index,
        destination: vector.remote_gid,
        destination_lid: vector.remote_lid.get(),
        destination_mac: vector.remote_mac,
        service_level: (route >> if QpContext::has(qp, QpContext::INFINIBAND) { 28 } else { 29 }) as u8,
        traffic_class: (route >> 20) as u8,
        hop_limit: vector.hop_limit,
        flow_label: route & 0xf_ffff,
        ..Path::new_zeroed()
    };
    Ok(Datagram { path, qpn: vector.remote_qpn.get() & LOW_24_BITS, qkey: vector.qkey.get() })
}

fn binding(segment: BindWindow) -> Result<Operation, Malformed> {
    const RIGHTS: [(u32, Access); 3] = [
        (bind::REMOTE_READ, Access::REMOTE_READ),
        (bind::REMOTE_WRITE, Access::REMOTE_WRITE),
        (bind::ATOMIC, Access::REMOTE_ATOMIC),
    ];
    let (access, flags, key) = (segment.access.get(), segment.flags.get(), segment.new_rkey.get());
    Malformed::expect(
        "BindWindow.access",
        access,
        access & (bind::REMOTE_READ | bind::REMOTE_WRITE | bind::ATOMIC),
    )?;
    Malformed::expect("BindWindow.flags", flags, flags & (bind::TYPE_2 | bind::ZERO_BASED))?;
    let region =
        Sge { address: segment.address.get(), length: segment.length.get(), key: segment.region_lkey.get() };
    Ok(Operation::Bind(Bind {
        window: key,
        tag: key as u8,
        type2: flags & bind::TYPE_2 != 0,
        access: RIGHTS.iter().filter(|(bit, _)| access & bit != 0).map(|(_, right)| *right).collect(),
        start: if flags & bind::ZERO_BASED != 0 { 0 } else { region.address },
        region,
    }))
}
