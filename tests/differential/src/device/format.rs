//! Each family's WQEs and records, as far as a comparison has to know them.

use super::trap::PAGE_BYTES;
use crate::model::Family;
use ferroce_emulator::probe::{Layout, RingLayout};
use ferroce_kernel_abi::mlx4::AV_HAS_VLAN;
use std::ops::Range;

const SEGMENT_BYTES: usize = 16;
/// One of the two buffers of a BlueFlame register.
const BLUEFLAME_HALF: usize = 256;

pub fn segments(bytes: &[u8]) -> String {
    bytes.chunks(SEGMENT_BYTES).map(hex::encode).collect::<Vec<_>>().join(" ")
}

/// The name and place of each doorbell record of a QP and its CQs.
pub fn records(family: Family, layout: &Layout) -> Vec<(String, Range<usize>)> {
    let record = |what: &str, ring: &RingLayout, offset: usize, length: usize| {
        let start = ring.record as usize + offset;
        (ring.record != 0).then(|| (format!("{what} {:#x}", ring.number), start..start + length))
    };
    let cq_bytes = if family == Family::Hns { 4 } else { 8 };
    let send = record("send queue", &layout.send, if family == Family::Mlx5 { 4 } else { 0 }, 4);
    let cqs = layout.completions.iter().map(|ring| record("CQ", ring, 0, cq_bytes));
    [send, record("receive queue", &layout.receive, 0, 4)].into_iter().chain(cqs).flatten().collect()
}

/// The size of a half, if a run of stores went to a BlueFlame register.
pub fn blueflame_half(family: Family, address: usize, length: usize) -> Option<usize> {
    let blueflame = match family {
        Family::Mlx5 => address % PAGE_BYTES >= ferroce_kernel_abi::mlx5::UAR_BLUEFLAME,
        Family::Mlx4 => length > 8,
        Family::Hns => false,
    };
    blueflame.then_some(BLUEFLAME_HALF)
}

/// Without a flow label, a RoCE v2 datagram's UDP source port is drawn at random. Only its range counts.
/// mlx4 has no such port, but a VLAN and a MAC that stock fills from uninitialised memory unless they are in use.
fn normalise_address(family: Family, wqe: &mut [u8]) {
    let word = |offset: usize| <[u8; 4]>::try_from(&wqe[offset..offset + 4]).unwrap_or_default();
    let (flow_label, high, low) = match family {
        Family::Mlx5 => (u32::from_be_bytes(word(44)), 30, 31),
        Family::Hns => (u32::from_le_bytes(word(36)), 23, 22),
        Family::Mlx4 => {
            let (has_vlan, has_lid) =
                (u32::from_be_bytes(word(16)) & AV_HAS_VLAN != 0, wqe[22..24] != [0; 2]);
            return wqe[if has_vlan { 58 } else { 56 }..if has_lid { 64 } else { 58 }].fill(0);
        }
    };
    if flow_label & 0xf_ffff == 0 && wqe[high] >= 0xc0 {
        (wqe[high], wqe[low]) = (0xc0, 0);
    }
}

/// A WQE up to the size that it states.
pub fn send_wqe(family: Family, bytes: &[u8], datagram: bool) -> String {
    let stated =
        if family == Family::Hns { bytes.len() } else { usize::from(bytes[7] & 0x3f) * SEGMENT_BYTES };
    let mut wqe = bytes[..stated.min(bytes.len())].to_vec();
    if datagram && wqe.len() >= 64 {
        normalise_address(family, &mut wqe);
    }
    segments(&wqe)
}

/// A doorbell, or the copy of a WQE, which is padded to whole blocks.
pub fn pushed(family: Family, bytes: &[u8], datagram: bool) -> String {
    match bytes.len() {
        ..=8 => segments(bytes),
        length => format!("{length} bytes, {}", send_wqe(family, bytes, datagram)),
    }
}

/// A receive WQE up to its end marker. `without_link` leaves out the first segment of a ConnectX SRQ's WQE.
pub fn receive_wqe(family: Family, bytes: &[u8], without_link: bool) -> String {
    let list = &bytes[if without_link { SEGMENT_BYTES } else { 0 }..];
    let is_marker = |segment: &[u8]| match family {
        Family::Hns => segment[..4] == [0, 0, 0, 0x80],
        _ => segment[4..8] == [0, 0, 1, 0],
    };
    let end = list
        .chunks(SEGMENT_BYTES)
        .position(is_marker)
        .map_or(list.len(), |index| (index + 1) * SEGMENT_BYTES);
    segments(&list[..end])
}
