//! Faults that providers have really had, as programs that run on any NIC and panic if one is back.
//!
//! `ferroce-regressions NAME` runs one of them through both posting and both polling APIs.

use std::io::{self, Result};
use std::{env, thread};

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

const SOURCE: usize = 0;
const TARGET: usize = 8192;
const UNTOUCHED: u8 = 0xee;

/// A connected pair, used through the newer APIs or the older.
struct Link {
    pd: Pd,
    path: Path,
    spec: QpSpec,
    cq: CqEx,
    mr: Mr,
    from: Qp,
    to: Qp,
    ah: Option<Ah>,
    extended: bool,
}

fn pattern(length: usize, salt: usize) -> Vec<u8> {
    (0..length).map(|index| ((index * 7 + salt * 13) % 233) as u8).collect()
}

impl Link {
    fn new(kind: ibv_qp_type, extended: bool, cq_flags: u32) -> Result<Self> {
        let context = Context::open_first()?;
        let fields =
            IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP;
        let cq =
            context.create_cq_ex(&CqSpec { entries: 63, fields, flags: cq_flags, ..Default::default() })?;
        let (pd, path) = (context.alloc_pd()?, context.local_path(1)?);
        let mut spec = QpSpec::new(kind, &cq).with_builder();
        // hip08 inlines no more than 32 bytes.
        let max_inline_data = if is_hip08(&context)? { 32 } else { 220 };
        spec.cap =
            ibv_qp_cap { max_send_wr: 8, max_recv_wr: 8, max_send_sge: 14, max_recv_sge: 3, max_inline_data };
        // Only with every request signaled does ConnectX return read data in the CQE by default.
        spec.signal_all = true;
        let (from, to) = pd.connected_pair(&spec, &path)?;
        let ah = (kind == IBV_QPT_UD).then(|| pd.create_ah(&path.address)).transpose()?;
        Ok(Self { mr: pd.register_new(2 * TARGET, ALL_ACCESS)?, pd, path, spec, cq, from, to, ah, extended })
    }

    /// `count` pieces that make up `length` bytes at `offset`.
    fn pieces(&self, offset: usize, length: usize, count: usize) -> Vec<Sge> {
        let cut = |index: usize| length * index / count;
        (0..count).map(|index| self.mr.sge(offset + cut(index), cut(index + 1) - cut(index))).collect()
    }

    fn post(&self, id: u64, op: Op, pieces: &[Sge], flags: u32) -> Result<()> {
        if !self.extended {
            let request = SendWr::new(id, op, pieces).flags(flags);
            let mut request = self.ah.as_ref().map_or(request, |ah| request.to(ah, self.to.number(), QKEY));
            return Ok(self.from.post_send(&mut request)?);
        }
        let mut batch = self.from.extended()?.start();
        batch.request(id, flags & !IBV_SEND_INLINE, op);
        self.ah.iter().for_each(|ah| _ = batch.to(ah, self.to.number(), QKEY));
        _ = if flags & IBV_SEND_INLINE != 0 { batch.inline_list(pieces) } else { batch.sge_list(pieces) };
        batch.complete()
    }

    /// The next completions, all successful, in the order of their ids.
    fn completions(&self, count: usize) -> Result<Vec<ibv_wc>> {
        let mut all = if self.extended { self.cq.wait_ex(count) } else { self.cq.wait(count) }?;
        all.iter().for_each(|wc| assert_eq!(wc.status, IBV_WC_SUCCESS, "{}", status_text(wc.status)));
        all.sort_by_key(|wc| wc.wr_id);
        Ok(all)
    }

    /// Checks that `transfer` moves exactly `length` new bytes to `skipped` bytes into the target.
    fn moves(
        &self,
        length: usize,
        skipped: usize,
        salt: usize,
        transfer: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut bytes = pattern(length, salt);
        self.mr.write(SOURCE, &bytes);
        self.mr.write(TARGET, &vec![UNTOUCHED; skipped + length + 64]);
        transfer()?;
        bytes.extend([UNTOUCHED; 64]);
        assert_eq!(self.mr.read(TARGET + skipped, length + 64), bytes, "{length} bytes, at step {salt}");
        Ok(())
    }

    /// Sends a message in `count` pieces, checks its arrival, and gives the receive's completion.
    fn send(&self, op: Op, length: usize, count: usize, flags: u32, salt: usize) -> Result<ibv_wc> {
        let (grh, mut received) = (if self.ah.is_some() { 40 } else { 0 }, ibv_wc::default());
        self.moves(length, grh, salt, || {
            let room = [self.mr.sge(TARGET, 5), self.mr.sge(TARGET + 5, 30), self.mr.sge(TARGET + 35, 2000)];
            self.to.post_recv(&mut RecvWr::new(2, &room))?;
            self.post(1, op, &self.pieces(SOURCE, length, count), flags)?;
            let both = self.completions(2)?;
            assert_eq!((both[0].wr_id, both[0].opcode, both[1].wr_id), (1, IBV_WC_SEND, 2));
            assert_eq!((both[1].opcode, both[1].byte_len as usize), (IBV_WC_RECV, grh + length));
            received = both[1];
            Ok(())
        })?;
        Ok(received)
    }
}

fn is_hip08(context: &Context) -> Result<bool> {
    let device = context.query_device()?;
    Ok(device.vendor_id == 0x19e5 && device.hw_ver < 0x30)
}

fn transports() -> Result<&'static [ibv_qp_type]> {
    Ok(if is_hip08(&Context::open_first()?)? { &[IBV_QPT_RC] } else { &[IBV_QPT_RC, IBV_QPT_UD] })
}

/// A WQE of several blocks is right from every start near the ring's end.
fn ring_end(extended: bool) -> Result<()> {
    for &kind in transports()? {
        let link = Link::new(kind, extended, 0)?;
        let longest = link.spec.cap.max_inline_data as usize;
        let pointers = [3, 6, 10, 14].map(|count| (300, count, 0));
        let inline = [(longest, 1), (longest, 5), (longest / 2, 3), (longest / 3, 2)];
        for (length, count, flags) in
            pointers.into_iter().chain(inline.map(|(length, count)| (length, count, IBV_SEND_INLINE)))
        {
            // No ring here has more than 64 blocks, and a run of 0 to 2 fillers visits them all.
            for step in 0..192 {
                link.send(Op::Send, length, count, flags, step)?;
                (0..step / 64).try_for_each(|_| link.send(Op::Send, 1, 1, 0, step).map(drop))?;
            }
        }
    }
    Ok(())
}

/// Data that the NIC returns inside a CQE reaches the buffer, at every length.
fn data_in_cqe(extended: bool) -> Result<()> {
    let link = Link::new(IBV_QPT_RC, extended, 0)?;
    for length in 0..=130 {
        link.send(Op::Send, length, 1, 0, length)?;
        for count in [1, 3, 9] {
            link.moves(length, 0, count, || {
                link.post(1, Op::Read(link.mr.remote(SOURCE)), &link.pieces(TARGET, length, count), 0)?;
                link.completions(1).map(drop)
            })?;
        }
    }
    link.moves(8, 0, 1, || {
        link.post(1, Op::FetchAdd(link.mr.remote(SOURCE), 0), &link.pieces(TARGET, 8, 1), 0)?;
        link.completions(1).map(drop)
    })
}

/// Destroying a QP between `ibv_start_poll` and `ibv_next_poll` leaves nothing dangling.
fn destroy_while_polling(extended: bool) -> Result<()> {
    // With a CQ lock, verbs allows no such call.
    let link = Link::new(IBV_QPT_RC, extended, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
    let (doomed, _peer) = link.pd.connected_pair(&link.spec, &link.path)?;
    let (write, pieces) = (Op::Write(link.mr.remote(TARGET)), link.pieces(SOURCE, 8, 1));
    for id in [1, 2] {
        doomed.post_send(&mut SendWr::new(id, write, &pieces))?;
    }
    link.post(3, write, &pieces, 0)?;
    let mut poll = link.cq.start_poll()?.expect("an emulated NIC completes a local write at once");
    assert_eq!(poll.wr_id(), 1);
    doomed.handle.destroy()?;
    // The next QP may get the same number and memory.
    let _successors = link.pd.connected_pair(&link.spec, &link.path)?;
    assert!(poll.advance()?);
    assert_eq!((poll.wr_id(), poll.read_qp_num()), (3, link.from.number()));
    assert!(!poll.advance()?);
    Ok(())
}

/// A failed `ibv_start_poll` holds no lock and loses no completion.
fn failed_start_poll(extended: bool) -> Result<()> {
    let link = Link::new(IBV_QPT_RC, extended, 0)?;
    for id in 0..4 {
        assert!(link.cq.start_poll()?.is_none());
        link.post(id, Op::Write(link.mr.remote(TARGET)), &link.pieces(SOURCE, 8, 1), 0)?;
        let cq = link.cq.raw().cast::<ibv_cq_ex>();
        // SAFETY: a live extended CQ.
        let refusal =
            unsafe { (*cq).start_poll.expect("an extended CQ")(cq, &mut ibv_poll_cq_attr { comp_mask: 1 }) };
        assert_eq!(refusal, libc::EINVAL);
        let found =
            thread::scope(|scope| scope.spawn(|| link.completions(1)).join().expect("the other thread"))?;
        assert_eq!(found[0].wr_id, id);
    }
    Ok(())
}

/// A slot that is reused for another kind of request keeps no old flag or side data.
fn reused_slots(extended: bool) -> Result<()> {
    let link = Link::new(IBV_QPT_RC, extended, 0)?;
    let one = |op, pieces: &[Sge], opcode| {
        link.post(1, op, pieces, IBV_SEND_FENCE)?;
        assert_eq!(link.completions(1)?[0].opcode, opcode);
        Ok(())
    };
    // Seven kinds, against rings whose sizes are powers of two, put every kind after every other.
    for step in 0..7 * 64 * 7 {
        let (source, target) = (link.mr.remote(SOURCE), link.mr.remote(TARGET));
        match (step + step / 448) % 7 {
            0 => {
                assert_eq!(immediate(&link.send(Op::SendImmediate(77), 9, 1, IBV_SEND_SOLICITED, step)?), 77)
            }
            1 => assert_eq!(link.send(Op::Send, 30, 2, IBV_SEND_INLINE, step)?.wc_flags & IBV_WC_WITH_IMM, 0),
            2 => assert_eq!(link.send(Op::Send, 0, 0, 0, step)?.wc_flags & IBV_WC_WITH_IMM, 0),
            3 => link.moves(90, 0, step, || {
                one(Op::Write(target), &link.pieces(SOURCE, 90, 2), IBV_WC_RDMA_WRITE)
            })?,
            4 => link.moves(20, 0, step, || {
                one(Op::Read(source), &link.pieces(TARGET, 20, 1), IBV_WC_RDMA_READ)
            })?,
            5 => link.moves(8, 0, step, || {
                one(Op::FetchAdd(source, 1), &link.pieces(TARGET, 8, 1), IBV_WC_FETCH_ADD)
            })?,
            _ => {
                let swap = Op::CompareSwap { target: source, compare: 0, swap: 0 };
                link.moves(8, 0, step, || one(swap, &link.pieces(TARGET, 8, 1), IBV_WC_COMP_SWAP))?
            }
        }
    }
    Ok(())
}

/// The counters of a WQE and of a doorbell record have 16 bits.
fn counter_overflow(extended: bool) -> Result<()> {
    let link = Link::new(IBV_QPT_RC, extended, 0)?;
    (0..66_000).try_for_each(|step| link.send(Op::Send, 12, 1 + step % 5, 0, step).map(drop))
}

/// A datagram's completion names its sender, and no more bits than that.
fn source_qp(extended: bool) -> Result<()> {
    for &kind in &transports()?[1..] {
        let link = Link::new(kind, extended, 0)?;
        assert_eq!(link.send(Op::Send, 16, 1, 0, 0)?.src_qp, link.from.number());
    }
    Ok(())
}

fn main() -> Result<()> {
    let check = match env::args().nth(1).unwrap_or_default().as_str() {
        "ring_end" => ring_end,
        "data_in_cqe" => data_in_cqe,
        "destroy_while_polling" => destroy_while_polling,
        "failed_start_poll" => failed_start_poll,
        "reused_slots" => reused_slots,
        "counter_overflow" => counter_overflow,
        "source_qp" => source_qp,
        other => return Err(io::Error::other(format!("no check is named {other:?}"))),
    };
    check(false).and_then(|()| check(true))
}
