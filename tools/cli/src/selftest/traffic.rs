//! Requests, and what they must do to memory and say in their completions.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::link::{HALF, Link, MAX_SGES, Request, Transport};

/// The size of the GRH that precedes the data of a datagram.
const HEADER: usize = 40;
/// The bytes between two SGEs, which a transfer must not change.
const GAP: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Transfer {
    Send,
    SendImmediate,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    CompareSwap,
    FetchAdd,
}

impl Transfer {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImmediate | Self::SendInvalidate)
    }

    /// Its `IBV_QP_EX_WITH_*`, and the opcode of its completion.
    pub fn codes(self) -> (u32, ibv_wc_opcode) {
        match self {
            Self::Send => (IBV_QP_EX_WITH_SEND, IBV_WC_SEND),
            Self::SendImmediate => (IBV_QP_EX_WITH_SEND_WITH_IMM, IBV_WC_SEND),
            Self::SendInvalidate => (IBV_QP_EX_WITH_SEND_WITH_INV, IBV_WC_SEND),
            Self::Write => (IBV_QP_EX_WITH_RDMA_WRITE, IBV_WC_RDMA_WRITE),
            Self::WriteImmediate => (IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE),
            Self::Read => (IBV_QP_EX_WITH_RDMA_READ, IBV_WC_RDMA_READ),
            Self::CompareSwap => (IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP),
            Self::FetchAdd => (IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD),
        }
    }
}

/// A list of equal requests, of which only the last is signaled.
#[derive(Clone, Copy)]
pub struct ListSpec {
    pub requests: usize,
    pub bytes: usize,
    pub sges: usize,
    pub inline: bool,
}

impl ListSpec {
    pub const SMALL: Self = Self { requests: 1, bytes: 8, sges: 1, inline: false };
}

impl std::fmt::Display for ListSpec {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { requests, bytes, sges, inline } = self;
        write!(
            out,
            "list of {requests}, {bytes} bytes, num_sge {sges}{}",
            if *inline { ", inline" } else { "" }
        )
    }
}

/// Splits `bytes` from `start` on into ranges with gaps between them.
fn scatter(start: usize, bytes: usize, sges: usize) -> Vec<Range<usize>> {
    let edge = |piece: usize| bytes * piece / sges;
    (0..sges).map(|piece| start + edge(piece) + piece * GAP..start + edge(piece + 1) + piece * GAP).collect()
}

pub struct Traffic<'a> {
    pub link: Link<'a>,
    /// The rkey for the second half of the memory.
    pub rkey: u32,
    /// What the memory must hold once all that is posted has completed.
    pub expected: Vec<u8>,
    /// The parts of completions that verbs leaves to the device, which both providers should give alike.
    pub seen: BTreeSet<String>,
    /// The `wr_id`s of the last list.
    pub ids: Range<u64>,
    headers: Vec<usize>,
}

impl<'a> Traffic<'a> {
    pub fn new(link: Link<'a>) -> Self {
        let (rkey, ids) = (link.port.memory.rkey(), 1 << 40..1 << 40);
        Self { link, rkey, ids, expected: Vec::new(), seen: BTreeSet::new(), headers: Vec::new() }
    }

    /// Sizes just below and above the limits of inline data, a packet and data in a CQE, then lists that wrap the rings.
    pub fn list_specs(&self, transfer: Transfer) -> Vec<ListSpec> {
        let (mtu, mut list_specs) = (self.link.port.mtu(), vec![ListSpec::SMALL]);
        let sized = |bytes, sges, inline| ListSpec { requests: 1, bytes, sges, inline };
        if !transfer.is_atomic() {
            list_specs.extend(
                [(0, 0), (1, 1), (33, 2), (65, 1), (200, MAX_SGES), (mtu, 1)]
                    .map(|it| sized(it.0, it.1, false)),
            );
            if self.link.transport != Transport::Ud {
                list_specs.extend([sized(mtu + 1, 2, false), sized(65539, MAX_SGES, false)]);
            }
            let most = (self.link.sender.cap.max_inline_data as usize).min(mtu);
            if transfer != Transfer::Read && most >= 16 {
                list_specs.extend([sized(1, 1, true), sized(13, 2, true), sized(most, 1, true)]);
            }
        }
        let bytes = if transfer.is_atomic() { 8 } else { 100 };
        list_specs.extend([ListSpec { requests: 13, bytes, ..ListSpec::SMALL }; 5]);
        list_specs
    }

    /// Refills the memory, and assigns the `wr_id`s of the next list.
    pub fn begin(&mut self, requests: usize) {
        self.ids = self.ids.end..self.ids.end + requests as u64;
        self.expected = self.link.port.noise[self.ids.end as usize % 997 * 61..][..2 * HALF].to_vec();
        self.link.port.memory.write(0, &self.expected);
    }

    fn gather(&self, ranges: &[Range<usize>]) -> Vec<u8> {
        ranges.iter().map(|place| &self.expected[place.clone()]).collect::<Vec<_>>().concat()
    }

    fn expect(&mut self, ranges: &[Range<usize>], mut data: &[u8]) {
        for place in ranges {
            let piece = data.split_off(..place.len().min(data.len())).unwrap_or_default();
            self.expected[place.start..][..piece.len()].copy_from_slice(piece);
        }
    }

    fn sges(&self, ranges: &[Range<usize>]) -> Vec<Sge<'a>> {
        ranges.iter().map(|place| self.link.port.memory.sge(place.start, place.len())).collect()
    }

    /// The immediate data of a request, or the key that it invalidates.
    fn word(&self, transfer: Transfer, id: u64) -> u32 {
        if transfer == Transfer::SendInvalidate { self.rkey } else { 0xa1b2_c300 ^ id as u32 }
    }

    fn header_bytes(&self) -> usize {
        if self.link.transport == Transport::Ud { HEADER } else { 0 }
    }

    /// Posts a list, and its receives if it needs them.
    pub fn start(&mut self, transfer: Transfer, spec: ListSpec) -> Result<()> {
        self.begin(spec.requests);
        let (mut list, header) = (Vec::new(), self.header_bytes());
        for (id, slot) in self.ids.clone().zip(0..) {
            // Only atomics are aligned.
            let near = 256 * slot + if transfer.is_atomic() { 8 } else { 3 };
            let (local, far) = (scatter(near, spec.bytes, spec.sges), HALF + near);
            let (data, remote) = (self.gather(&local), scatter(far, spec.bytes, 1));
            let (target, word) =
                (Remote { rkey: self.rkey, ..self.link.port.memory.remote(far) }, self.word(transfer, id));
            let (there, operand) = (self.gather(&remote), 0x0123_4567_89ab_cdef + id);
            let old = there.first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes));
            // Every other comparison fails.
            let (op, new) = match transfer {
                Transfer::Send => (Op::Send, 0),
                Transfer::SendImmediate => (Op::SendImmediate(word), 0),
                Transfer::SendInvalidate => (Op::SendInvalidate(word), 0),
                Transfer::Write => (Op::Write(target), 0),
                Transfer::WriteImmediate => (Op::WriteImmediate(target, word), 0),
                Transfer::Read => (Op::Read(target), 0),
                Transfer::CompareSwap => (
                    Op::CompareSwap { target, compare: old ^ id & 1, swap: operand },
                    if id & 1 == 0 { operand } else { old },
                ),
                Transfer::FetchAdd => (Op::FetchAdd(target, operand), old.wrapping_add(operand)),
            };
            if transfer.is_send() {
                // A receive is longer than its message, and its SGEs end at other offsets.
                let mut ranges = scatter(far + header + GAP, spec.bytes + 7, spec.sges.clamp(1, 2));
                self.expect(&ranges, &data);
                if header != 0 {
                    ranges.insert(0, far..far + header);
                    self.headers.push(far);
                }
                self.link.post_receive(id, &self.sges(&ranges))?;
            } else if matches!(transfer, Transfer::Write | Transfer::WriteImmediate) {
                self.expect(&remote, &data);
            } else {
                self.expect(&local, &there);
            }
            if transfer.is_atomic() {
                self.expect(&remote, &new.to_ne_bytes());
            } else if transfer == Transfer::WriteImmediate {
                self.link.post_receive(id, &[])?;
            }
            let flags = u32::from(id + 1 == self.ids.end) * IBV_SEND_SIGNALED
                + u32::from(spec.inline) * IBV_SEND_INLINE;
            list.push(Request { id, op, sges: self.sges(&local), flags });
        }
        self.link.post(&self.link.sender, &list)
    }

    /// Waits for the last request of the list that `qp` was given.
    pub fn sent(&self, qp: &Qp, opcode: ibv_wc_opcode) -> Result<()> {
        let completion = self.link.sends.expect("send", self.ids.end - 1..self.ids.end, IBV_WC_SUCCESS)?[0];
        ensure!(
            completion.opcode == opcode,
            "a send completion has opcode {}, not {opcode}",
            completion.opcode
        );
        ensure!(completion.qp_num == qp.number(), "a send completion has the wrong qp_num");
        Ok(())
    }

    /// Checks the other end's completions.
    pub fn received(&mut self, transfer: Transfer, spec: ListSpec) -> Result<()> {
        let (opcode, flag) = match transfer {
            Transfer::Send => (IBV_WC_RECV, 0),
            Transfer::SendImmediate => (IBV_WC_RECV, IBV_WC_WITH_IMM),
            Transfer::SendInvalidate => (IBV_WC_RECV, IBV_WC_WITH_INV),
            Transfer::WriteImmediate => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM),
            _ => return self.link.receives.expect("receive", 0..0, IBV_WC_SUCCESS).map(drop),
        };
        let header = self.header_bytes();
        for completion in self.link.receives.expect("receive", self.ids.clone(), IBV_WC_SUCCESS)? {
            let ibv_wc { wr_id, wc_flags, qp_num, src_qp, .. } = completion;
            let word = self.word(transfer, wr_id);
            for (field, value, right) in [
                ("opcode", completion.opcode, opcode),
                ("byte_len", completion.byte_len, (header + spec.bytes) as u32),
                ("wc_flags", wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV), flag),
                ("imm_data", if flag == 0 { word } else { immediate(&completion) }, word),
                ("qp_num", qp_num, self.link.receiver.number()),
                (
                    "src_qp",
                    if header == 0 { 0 } else { src_qp },
                    if header == 0 { 0 } else { self.link.sender.number() },
                ),
            ] {
                ensure!(value == right, "a receive completion has {field} {value:#x}, not {right:#x}");
            }
            self.seen.insert(format!("wc_flags {wc_flags:#x}"));
        }
        Ok(())
    }

    /// Compares all of the memory, so that a stray byte is found too.
    pub fn check_memory(&mut self) -> Result<()> {
        let (port, start) = (self.link.port, Instant::now());
        for at in self.headers.drain(..) {
            self.expected[at..][..HEADER].copy_from_slice(&port.memory.read(at, HEADER));
        }
        loop {
            // A UC write completes before it has arrived.
            let is_final = self.link.transport != Transport::Uc || start.elapsed() > port.patience;
            let actual = port.memory.read(0, 2 * HALF);
            if actual == self.expected {
                return Ok(());
            } else if is_final {
                let wrong: Vec<_> = (0..2 * HALF).filter(|&at| actual[at] != self.expected[at]).collect();
                let side = if wrong[0] < HALF { "requester" } else { "responder" };
                bail!(
                    "wrong data in {} of the bytes, from the {side}'s offset {}",
                    wrong.len(),
                    wrong[0] % HALF
                );
            }
            std::thread::yield_now();
        }
    }

    /// Posts one list, and checks its completions and its data.
    pub fn exchange(&mut self, transfer: Transfer, spec: ListSpec) -> Result<()> {
        self.start(transfer, spec)?;
        self.sent(&self.link.sender, transfer.codes().1)?;
        self.received(transfer, spec)?;
        self.check_memory()
    }
}
