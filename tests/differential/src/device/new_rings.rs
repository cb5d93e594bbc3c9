//! Every byte of a QP's rings before its first request. A card prefetches entries that were never posted.

use super::format::segments;
use super::ring::{BLOCK_BYTES, STAMP};
use super::stores::Raw;
use crate::model::Family;
use crate::transcript::{cover, note};
use ferroce_emulator::probe::{Layout, RingLayout};

/// Where an mlx4 control segment has the WQE's size, in segments.
const SIZE_BYTE: usize = 7;

/// Stock keeps a free slot's size in its control segment, to know how many blocks to stamp. The 64 segments of the
/// largest slot overflow that field, and so stock stamps none of its blocks.
fn normalise_mlx4_slot(slot: &mut [u8], is_stock: bool) {
    if is_stock && std::mem::take(&mut slot[SIZE_BYTE]) == 64 {
        slot.chunks_mut(BLOCK_BYTES).skip(1).for_each(|block| block[..STAMP.len()].copy_from_slice(&STAMP));
    }
}

/// One line for each run of equal entries.
fn note_ring(name: &str, ring: &RingLayout, normalise: impl Fn(&mut [u8])) {
    if ring.range().is_empty() {
        return;
    }
    let mut bytes = Raw(ring.range()).read();
    bytes.chunks_mut(ring.entry_bytes as usize).for_each(normalise);
    let entries: Vec<_> = bytes.chunks(ring.entry_bytes as usize).collect();
    for run in entries.chunk_by(|one, next| one == next) {
        note!("new {name}, {} entries: {}", run.len(), segments(run[0]));
    }
    cover("new rings");
}

pub fn note_all(family: Family, layout: &Layout, is_stock: bool) {
    note_ring("SQ", &layout.send, |slot| {
        if family == Family::Mlx4 {
            normalise_mlx4_slot(slot, is_stock);
        }
    });
    for (name, ring) in [
        ("RQ or SRQ", &layout.receive),
        ("send CQ", &layout.completions[0]),
        ("receive CQ", &layout.completions[1]),
        ("extended SGE ring", &layout.extended_sges),
        ("SRQ index queue", &layout.srq_indexes),
    ] {
        note_ring(name, ring, |_| {});
    }
}
