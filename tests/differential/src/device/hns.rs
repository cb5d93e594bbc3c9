//! Normalises the listed differences in what hip08 and hip09 are given.
//!
//! The places of fields are written out here, not taken from the definitions that ferroce and the emulator share.

use crate::transcript::cover;

const FENCE: u32 = 1 << 9;
const STRONG_ORDER: u32 = 1 << 10;
const INLINE: u32 = 1 << 12;
const DIRECT: u32 = 1 << 31;
/// With [`DIRECT`], the count of requests in bits 15 to 30, and the service level in bits 13, 14, 5 and 6.
const DIRECT_FIELDS: u32 = 0xffff_e060;
const SRQ_DOORBELL: u32 = 2;

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The provider whose WQEs and doorbells are being normalised.
#[derive(Clone, Copy, Default)]
pub struct Writer {
    pub is_stock: bool,
    /// The QP that it last posted to.
    pub qpn: u32,
}

/// A send WQE, without the fields of a direct one. `is_built` says that it came through `ibv_wr_*`.
pub fn wqe(wqe: &[u8], writer: Writer, is_built: bool, datagram: bool) -> Vec<u8> {
    let has_extended_entries = wqe.len() > 64;
    let mut words = words(wqe);
    if words[0] & DIRECT != 0 {
        words[0] &= !DIRECT_FIELDS;
    }
    if is_built && !datagram {
        if writer.is_stock && words[0] & FENCE != 0 {
            words[0] ^= FENCE | STRONG_ORDER;
        }
        // What `wr_set_sge_rc` and `set_inline_data_list_rc` in stock's hns_roce_u_hw_v2.c leave as it was.
        let (is_inline, sges) = (words[0] & INLINE != 0, words[3] >> 24);
        if !has_extended_entries {
            words[4] &= !0xff_ffff;
            words[3] &= if is_inline { 0xff_ffff } else { u32::MAX };
        }
        // `wr_set_sge_rc` also writes an empty SGE, and does not count it.
        if writer.is_stock && !is_inline && sges == 0 {
            words[8..12].fill(0);
        }
    }
    bytes(&words)
}

/// A doorbell, or the one that a direct WQE stands for.
pub fn doorbell(stored: &[u8], writer: Writer) -> Vec<u8> {
    match words(stored)[..] {
        [control, ..] if stored.len() == 64 && control & DIRECT != 0 => {
            cover("direct WQEs");
            let level = control >> 5 & 3 | (control >> 13 & 3) << 2;
            bytes(&[writer.qpn, level << 16 | control >> 15 & 0xffff])
        }
        // `update_srq_db` fills its fields into a variable that was not initialised.
        [queue, count] if writer.is_stock && queue >> 24 & 0xf == SRQ_DOORBELL => {
            bytes(&[queue & 0xfff_ffff, count & 0xffff])
        }
        _ => stored.to_vec(),
    }
}
