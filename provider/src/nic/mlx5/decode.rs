//! The CQE decoder.

use std::mem::offset_of;

use ferroce_kernel_abi::mlx5::*;
use ferroce_verbs_abi::*;

use super::Mlx5;
use super::encode::key_change_opcode;
use crate::hw::{Block, NO, Segment, by_now, opaque};
use crate::nic::connectx::{ConsumerIndex, Receiver, SENT, SgeList, status, with_grh_flag};
use crate::nic::{CompletionQueue, Decoded, Owner, Subject};
use crate::queue::{CqeFormat, CqeRing, Outcome, Plain, Sources, as_invalidated_key};

const NUMBER: u32 = 0xff_ffff;
/// With [`syndrome::REMOTE_ABORTED`]: a receive met a page fault, and has to be posted again.
const VENDOR_PAGE_FAULT: u32 = 0x93;

const HOLDS_DATA: u8 = CQE_HOLDS_32 | CQE_HOLDS_64;

/// By the low bits of a CQE's kind.
const RECEIVED: [Outcome; 4] = {
    let mut table = [Outcome::received(IBV_WC_RECV, 0); 4];
    table[cqe_kind::WRITE_IMMEDIATE as usize] = Outcome::received(IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_IMMEDIATE as usize] = Outcome::received(IBV_WC_RECV, IBV_WC_WITH_IMM);
    table[cqe_kind::RECEIVED_INVALIDATE as usize % 4] = Outcome::received(IBV_WC_RECV, IBV_WC_WITH_INV);
    table
};

pub struct Format;

impl CqeFormat<64> for Format {
    const OWNER_BYTE: usize = offset_of!(Cqe, kind_owner);
    const OWNER: u8 = CQE_OWNER;
    const FIRST_LAP: u8 = 0;

    fn fields_offset(stride: u32) -> u32 {
        stride - 64
    }

    #[inline(always)]
    fn is(kind: Plain, marks: u32) -> bool {
        let bits = marks & u32::from(0xf0 | HOLDS_DATA | CQE_OWNER);
        match kind {
            Plain::Sent => bits == u32::from(cqe_kind::SENT << 4),
            // Any other bit goes to the top.
            Plain::Received => {
                let kinds = u32::from(cqe_kind::WRITE_IMMEDIATE)..=cqe_kind::RECEIVED_IMMEDIATE.into();
                kinds.contains(&bits.rotate_right(4))
            }
            // Two branches are fewer steps than the compiler's one.
            Plain::Any => {
                marks & u32::from(CQE_OWNER) == 0
                    && by_now(marks as usize) < usize::from(cqe_kind::INVALID << 4)
            }
        }
    }
}

/// The length and the QP number, where a completion has them.
#[inline(always)]
fn middle(fields: Block<64>) -> Segment {
    const { assert!(offset_of!(Cqe, opcode_qpn) - offset_of!(Cqe, byte_count) == 12) };
    fields
        .window(offset_of!(Cqe, byte_count))
        .pick([NO, NO, NO, NO, 3, 2, 1, 0, NO, NO, NO, NO, 15, 14, 13, NO])
}

/// The WQE counter, below two bytes that an index into a ring drops. This takes one instruction less.
#[inline(always)]
fn counter(fields: Block<64>) -> u32 {
    u32::from_be_bytes(fields.get(offset_of!(Cqe, wqe_counter) - 2))
}

/// What a receive's completion says of the sender.
#[inline(always)]
fn sender(fields: Block<64>) -> Segment {
    let cqe: Cqe = fields.get(0);
    // From offset 16: the path bits are byte 1, the LID 6 and 7, the level and the GRH's kind 8, and the QP 9 to 11. The
    // P_Key index goes to 14.
    let source = fields.window(16).with_word(3, u32::from_ne_bytes(cqe.immediate.to_bytes()));
    let source = source.pick([11, 10, 9, NO, 8, NO, NO, NO, 15, 14, 7, 6, 8, 1, NO, NO]);
    with_grh_flag(source.and(Segment::of([u32::MAX, 0x30, u32::MAX, 0x7f0f])))
}

#[repr(C)]
pub struct Completions {
    pub record: ConsumerIndex,
    pub null_lkey: Option<u32>,
    pub ring: CqeRing<Format, 64>,
}

#[inline(always)]
fn xrc_key(fields: Block<64>) -> u32 {
    fields.get::<Cqe>(0).user_index.get() & NUMBER
}

/// How much of a CQE's work a decoder does.
const NO_DATA: u8 = 0;
const PLAIN: u8 = 1;
const ALL: u8 = 2;

impl Completions {
    #[inline(always)]
    fn sent<const WORK: u8>(
        &self,
        fields: Block<64>,
        sources: &Sources<Mlx5>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        // Each field is loaded where it is used, so that few are in registers at once.
        let cqe = || fields.get::<Cqe>(0);
        let opcode_qpn = opaque(cqe().opcode_qpn.get() as usize) as u32;
        let origin = sources.qps.get(opcode_qpn & NUMBER)?;
        let entry = origin.send.entries.at(counter(fields));
        let (Some(done), [opcode, ..]) = (entry.note.retires(&origin.send), opcode_qpn.to_be_bytes()) else {
            std::hint::cold_path();
            return None;
        };
        SENT[usize::from(opcode) % SENT.len()].fill(completion, entry.id(), middle(fields), None);
        let mut decoded = Decoded::Success;
        if opcode == opcode::UMR {
            std::hint::cold_path();
            completion.opcode =
                key_change_opcode(&origin.send.entries, cqe().wqe_counter.get().into()).id() as u32;
        } else if WORK != NO_DATA && cqe().kind_owner & HOLDS_DATA != 0 {
            decoded =
                self.scatter::<WORK>(fields, origin.nic.gather_list(cqe().wqe_counter.get())?, completion)?;
        }
        origin.send.retire(done);
        Some(decoded)
    }

    #[inline(always)]
    fn received<const WORK: u8>(
        &self,
        fields: Block<64>,
        sources: &Sources<Mlx5>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        // Each kind of queue gets its own copy of the rest, without the other's branches.
        let origin = sources.qps.get(fields.get::<Cqe>(0).opcode_qpn.get() & NUMBER);
        match Receiver::own(origin) {
            Some(own) => self.received_by::<WORK>(own, fields, completion),
            None => self.received_by::<WORK>(
                Receiver::shared(sources, origin, || xrc_key(fields))?,
                fields,
                completion,
            ),
        }
    }

    #[inline(always)]
    fn received_by<const WORK: u8>(
        &self,
        receiver: Receiver<Mlx5>,
        fields: Block<64>,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let cqe = || fields.get::<Cqe>(0);
        let (place, kind_owner) = (cqe().wqe_counter.get().into(), cqe().kind_owner);
        let (request, middle) = (
            receiver.request(place)?,
            middle(fields).with_word(2, u32::from_ne_bytes(cqe().immediate.to_bytes())),
        );
        RECEIVED[usize::from(kind_owner >> 4) % RECEIVED.len()].fill(
            completion,
            request.id(),
            middle,
            Some(sender(fields)),
        );
        if WORK == ALL && kind_owner >> 4 == cqe_kind::RECEIVED_INVALIDATE {
            as_invalidated_key(completion);
        }
        let mut decoded = Decoded::Success;
        if WORK != NO_DATA && kind_owner & HOLDS_DATA != 0 {
            let list = match receiver {
                Receiver::Own(origin) => origin.nic.scatter_list(origin.receive.retired()),
                Receiver::Shared(srq) => srq.nic.scatter_list(place),
            };
            decoded = self.scatter::<WORK>(fields, list, completion)?;
        }
        request.retire();
        Some(decoded)
    }

    /// Copies data that the NIC left in the CQE to the buffers of its request. Plainly, it is beside the fields, and one
    /// buffer takes it all.
    #[inline(always)]
    fn scatter<const WORK: u8>(
        &self,
        fields: Block<64>,
        list: SgeList,
        completion: &mut ibv_wc,
    ) -> Option<Decoded> {
        let (data, room) = if fields.get::<Cqe>(0).kind_owner & CQE_HOLDS_32 != 0 {
            (fields, 32)
        } else if WORK != ALL {
            return None;
        } else {
            let (ring, offset) = self.ring.place(fields);
            (ring.block(offset.wrapping_sub(64)), self.ring.stride() - 64)
        };
        let (length, mut copied) = (completion.byte_len as usize, 0);
        (length <= room as usize).then_some(())?;
        for sge in list.sges() {
            let bytes = (sge.length.get() as usize).min(length - copied);
            if Some(sge.lkey.get()) != self.null_lkey {
                // SAFETY: the program posted this buffer, and the request is not retired yet.
                unsafe { data.copy_to(copied, sge.address.get() as *mut u8, bytes) };
            }
            copied += bytes;
            if copied == length || WORK != ALL {
                break;
            }
        }
        if copied == length {
            return Some(Decoded::Success);
        }
        completion.status = IBV_WC_LOC_LEN_ERR;
        (WORK == ALL).then_some(Decoded::Failure)
    }

    #[cold]
    #[inline(never)]
    fn failed(&self, fields: Block<64>, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Option<Decoded> {
        let cqe: Cqe = fields.get(0);
        let (qp_num, place) = (cqe.opcode_qpn.get() & NUMBER, u32::from(cqe.wqe_counter.get()));
        let [.., vendor_err, syndrome] = cqe.timestamp.to_bytes();
        *completion =
            ibv_wc { status: status(syndrome), vendor_err: vendor_err.into(), qp_num, ..Default::default() };
        match cqe.kind_owner >> 4 {
            cqe_kind::SEND_ERROR => {
                let send = &sources.qps.get(qp_num)?.send;
                let entry = send.entries.at(place);
                completion.wr_id = entry.id();
                send.retire(entry.note.retires(send)?);
            }
            cqe_kind::RECEIVE_ERROR => {
                let receiver = Receiver::of(sources, sources.qps.get(qp_num), || xrc_key(fields))?;
                let request = receiver.request(place)?;
                completion.wr_id = request.id();
                if let (Receiver::Shared(srq), syndrome::REMOTE_ABORTED, VENDOR_PAGE_FAULT) =
                    (receiver, syndrome, completion.vendor_err)
                {
                    srq.queue.lock().post_again(&srq.slots, place as u16, completion.wr_id);
                    return Some(Decoded::Internal);
                }
                request.retire();
            }
            _ => return None,
        }
        Some(Decoded::Failure)
    }
}

impl CompletionQueue<Mlx5> for Completions {
    type Cqe = Block<64>;

    #[inline(always)]
    fn peek(&self) -> Option<Block<64>> {
        self.ring.peek()
    }

    #[inline(always)]
    fn has_more(&self) -> bool {
        self.ring.has_more()
    }

    #[inline(always)]
    fn decode(&self, fields: Block<64>, sources: &Sources<Mlx5>, completion: &mut ibv_wc) -> Decoded {
        match fields.get::<Cqe>(0).kind_owner >> 4 {
            cqe_kind::SENT => self.sent::<ALL>(fields, sources, completion),
            cqe_kind::WRITE_IMMEDIATE..=cqe_kind::RECEIVED_INVALIDATE => {
                self.received::<ALL>(fields, sources, completion)
            }
            _ => self.failed(fields, sources, completion),
        }
        .unwrap_or(Decoded::Unknown)
    }

    #[inline(always)]
    fn subject(fields: Block<64>) -> (u32, Subject) {
        let cqe: Cqe = fields.get(0);
        (
            cqe.opcode_qpn.get() & NUMBER,
            if cqe.kind_owner >> 4 == cqe_kind::SENT {
                Subject::Send(counter(fields))
            } else {
                Subject::Receive
            },
        )
    }

    #[inline(always)]
    fn peek_marked(&self) -> Option<(Block<64>, u32)> {
        self.ring.peek_marked()
    }

    #[inline(always)]
    fn is(kind: Plain, marks: u32) -> bool {
        Format::is(kind, marks)
    }

    #[inline(always)]
    fn decode_plain(
        &self,
        kind: Plain,
        fields: Block<64>,
        sources: &Sources<Mlx5>,
        completion: &mut ibv_wc,
    ) -> bool {
        let kind_owner = fields.get::<Cqe>(0).kind_owner;
        match kind_owner >> 4 {
            _ if kind == Plain::Sent => self.sent::<NO_DATA>(fields, sources, completion),
            _ if kind == Plain::Received => self.received::<NO_DATA>(fields, sources, completion),
            cqe_kind::WRITE_IMMEDIATE..=cqe_kind::RECEIVED_IMMEDIATE => {
                self.received::<PLAIN>(fields, sources, completion)
            }
            cqe_kind::SENT => self.sent::<PLAIN>(fields, sources, completion),
            _ => None,
        }
        .is_some()
    }

    #[inline(always)]
    fn timestamp(&self, fields: Block<64>) -> u64 {
        fields.get::<Cqe>(0).timestamp.get()
    }

    #[inline(always)]
    fn follower(
        &self,
        kind: Plain,
        first: Block<64>,
        count: usize,
    ) -> impl Fn(Block<64>) -> Option<Block<64>> {
        self.ring.follower(kind, first, count)
    }

    #[inline(always)]
    fn skip_to(&mut self, fields: Block<64>, count: u32) {
        self.ring.skip_to(fields, count);
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.ring.advance();
    }

    #[inline(always)]
    fn release(&mut self) {
        self.record.publish(self.ring.consumed());
    }

    fn clean(&mut self, mut unwanted: impl FnMut(Owner) -> bool) {
        let removed = self.ring.remove(|ring, index| {
            let cqe: Cqe = ring.fields(index).get(0);
            let is_receive = !matches!(cqe.kind_owner >> 4, cqe_kind::SENT | cqe_kind::SEND_ERROR);
            let receive = is_receive.then(|| (cqe.wqe_counter.get().into(), cqe.user_index.get() & NUMBER));
            unwanted(Owner { qp: cqe.opcode_qpn.get() & NUMBER, receive })
        });
        if removed {
            self.release();
        }
    }
}
