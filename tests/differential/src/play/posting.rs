//! Draws requests, and posts them through either API.

use super::episode::Episode;
use super::{MEMORY_BYTES, outcome};
use crate::model::Family;
use crate::transcript::{cover, note};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// No drawn message is longer, which keeps it within a datagram.
const LONGEST_MESSAGE: usize = 1024;
const GRH_BYTES: usize = 40;
/// Responders have the start of the memory and requesters the rest, as a copy onto itself has no certain result.
const RESPONDER_BYTES: usize = MEMORY_BYTES / 2;

/// A send request, before it takes the form of either API.
pub struct SendRequest {
    pub id: u64,
    pub op: Op<'static>,
    /// Takes the place of `op`.
    pub binding: Option<Binding>,
    pub flags: u32,
    pub sges: Vec<Sge<'static>>,
    pub qkey: u32,
    /// Spoils the C structure, for `ibv_post_send`.
    pub spoil: fn(&mut ibv_send_wr),
}

impl SendRequest {
    fn op(&self) -> Op<'_> {
        self.binding.as_ref().map_or(self.op, Op::Bind)
    }

    fn uses_a_receive(&self) -> bool {
        matches!(self.op(), Op::Send | Op::SendImmediate(_) | Op::SendInvalidate(_) | Op::WriteImmediate(..))
    }

    fn cover(&self, api: &str, transport: ibv_qp_type) {
        let transport = match transport {
            IBV_QPT_RC => "RC",
            IBV_QPT_UC => "UC",
            IBV_QPT_UD => "UD",
            _ => "XRC",
        };
        let op = format!("{:?}", self.op());
        cover("requests");
        cover(&format!("opcode {} through {api}", op.split(['(', ' ']).next().unwrap_or("")));
        cover(&format!("transport {transport} through {api}"));
        let flags = [
            (IBV_SEND_FENCE, "fence"),
            (IBV_SEND_SIGNALED, "signaled"),
            (IBV_SEND_SOLICITED, "solicited"),
            (IBV_SEND_INLINE, "inline"),
        ];
        for (_, name) in flags.iter().filter(|(flag, _)| self.flags & flag != 0) {
            cover(&format!("flag {name} through {api}"));
        }
    }
}

impl Episode<'_> {
    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    /// A buffer for a send request.
    pub fn send_sge(&mut self, length: usize) -> Sge<'static> {
        self.mr.sge(self.random.usize(RESPONDER_BYTES..=MEMORY_BYTES - length), length).detach()
    }

    /// A buffer for a receive.
    pub fn receive_sge(&mut self, length: usize) -> Sge<'static> {
        self.mr.sge(self.random.usize(..=RESPONDER_BYTES - length), length).detach()
    }

    /// Cuts `total` bytes in `count` SGEs, of which some may be empty.
    fn split_into_sges(
        &mut self,
        total: usize,
        count: usize,
        place: fn(&mut Self, usize) -> Sge<'static>,
    ) -> Vec<Sge<'static>> {
        let mut cuts: Vec<usize> =
            (1..count).map(|_| self.random.usize(..=total)).chain([0, total]).collect();
        cuts.sort_unstable();
        cuts.windows(2).take(count).map(|pair| place(self, pair[1] - pair[0])).collect()
    }

    /// A place for a whole message or an atomic.
    pub fn remote(&mut self) -> Remote {
        self.mr.remote(self.random.usize(..(RESPONDER_BYTES - LONGEST_MESSAGE) / 8) * 8)
    }

    /// A signaled request of this operation, with one SGE of eight bytes.
    pub fn simple(&mut self, op: Op<'static>) -> SendRequest {
        let (id, sges) = (self.id(), vec![self.send_sge(8)]);
        SendRequest { id, op, binding: None, flags: IBV_SEND_SIGNALED, sges, qkey: QKEY, spoil: |_| {} }
    }

    /// Any valid request for one end's send queue.
    pub fn draw(&mut self, end: usize) -> SendRequest {
        let (target, word, cap) = (self.remote(), self.random.u32(..), self.ends[end].qp.cap);
        let choices = [
            Op::Send,
            Op::SendImmediate(word),
            Op::Write(target),
            Op::WriteImmediate(target, word),
            Op::Read(target),
            Op::CompareSwap { target, compare: self.random.u64(..), swap: self.random.u64(..) },
            Op::FetchAdd(target, self.random.u64(..)),
        ];
        let choice = self.random.usize(
            ..match self.spec.kind {
                IBV_QPT_UD => 2,
                IBV_QPT_UC => 4,
                _ => choices.len(),
            },
        );
        let mut wanted = self.simple(choices[choice]);
        let inline = choice < 4 && cap.max_inline_data > 0 && self.random.u8(..3) == 0;
        if choice < 5 {
            let longest =
                if inline { LONGEST_MESSAGE.min(cap.max_inline_data as usize) } else { LONGEST_MESSAGE };
            let total = match self.random.u8(..8) {
                0 => longest,
                1..4 => self.random.usize(..=longest),
                _ => self.random.usize(..=longest.min(70)),
            };
            let most = (cap.max_send_sge as usize).min(self.player.model.max_sge as usize);
            let count = if self.random.bool() { 1 } else { self.random.usize(..=most) };
            // The probe `empty-inline` has that case.
            let fewest = usize::from(inline && self.player.model.family != Family::Mlx5);
            wanted.sges = self.split_into_sges(total, count.max(fewest), Self::send_sge);
        }
        let some = |flag, one_in, random: &mut fastrand::Rng| flag * u32::from(random.u8(..one_in) == 0);
        wanted.flags = u32::from(inline) * IBV_SEND_INLINE
            + some(IBV_SEND_SIGNALED, 2, &mut self.random)
            + some(IBV_SEND_SOLICITED, 4, &mut self.random)
            + some(IBV_SEND_FENCE, 5, &mut self.random);
        // A queue that is full of unsignaled requests would stay full.
        let run = &mut self.ends[end].unsignaled;
        wanted.flags |= u32::from(*run >= cap.max_send_wr / 4) * IBV_SEND_SIGNALED;
        *run = if wanted.flags & IBV_SEND_SIGNALED == 0 { *run + 1 } else { 0 };
        wanted
    }

    /// The end that posts next. An XRC target cannot.
    pub fn sender(&mut self) -> usize {
        usize::from(self.random.bool() && self.xrc_srq_number.is_none())
    }

    /// Posts a list of valid requests, often of one.
    pub fn send_some(&mut self) {
        let (end, builder) = (self.sender(), self.has_builder() && self.random.bool());
        let most = (self.ends[end].qp.cap.max_send_wr as usize).min(self.receive_limits.0).min(12);
        let count = if self.random.bool() { 1 } else { self.random.usize(1..=most) };
        // When `ibv_wr_*` overflows the queue, stock mlx5 goes on to write over its last WQE.
        let room = self.ends[end].qp.cap.max_send_wr;
        if builder && self.ends[end].queued + count as u32 > room {
            self.drain();
        }
        let count = if builder { count.min((room - room / 4) as usize) } else { count };
        let list: Vec<_> = (0..count).map(|_| self.draw(end)).collect();
        self.offer_receives(1 - end, &list);
        if self.post(end, &list, builder) < list.len() {
            self.drain();
        }
    }

    /// Makes sure that `list` will find receives.
    pub fn offer_receives(&mut self, end: usize, list: &[SendRequest]) {
        let needed = list.iter().filter(|wanted| wanted.uses_a_receive()).count();
        for _attempt in 0..2 {
            let missing = needed.saturating_sub(*self.credits(end));
            if missing > 0 && !self.receive_some(end, missing) {
                self.drain();
            }
        }
    }

    fn credits(&mut self, end: usize) -> &mut usize {
        &mut self.ends[if self.srq.is_some() { 0 } else { end }].credits
    }

    /// Whether so many more fit, once the CQs are empty. A reset takes none out of an SRQ, so there it is not known.
    pub fn has_room_for_receives(&mut self, end: usize, count: usize) -> bool {
        self.srq.is_none() && *self.credits(end) + count <= self.receive_limits.0
    }

    /// Posts a list of receives that hold any message, and says whether all were taken.
    pub fn receive_some(&mut self, end: usize, count: usize) -> bool {
        let mut list = |_| {
            // Short SGEs first, so that even data inside a CQE is scattered.
            let (count, total) = (self.random.usize(..self.receive_limits.1), self.random.usize(..80));
            let mut sges = self.split_into_sges(total, count, Self::receive_sge);
            let skips_empty = self.srq.is_none() && self.player.model.family != Family::Mlx4;
            sges.retain(|sge| skips_empty || sge.raw().length > 0);
            sges.push(self.receive_sge(LONGEST_MESSAGE + GRH_BYTES));
            sges
        };
        let lists: Vec<_> = (0..count).map(&mut list).collect();
        self.receive(end, &lists, |_| {})
    }

    /// Posts one receive for each list of SGEs.
    pub fn receive(&mut self, end: usize, lists: &[Vec<Sge>], spoil: fn(&mut ibv_recv_wr)) -> bool {
        let mut requests: Vec<_> = lists.iter().map(|sges| RecvWr::new(self.id(), sges)).collect();
        // SAFETY: a spoiled request names no more memory than before.
        requests.iter_mut().for_each(|request| spoil(unsafe { request.raw_mut() }));
        let result = match &self.srq {
            // Stock mlx4 has no errno for a full SRQ, or for too many SGEs.
            Some(srq) => srq.post_recv(link(&mut requests)).map_err(|error| match error.code {
                -1 if !self.context.is_ferroce() => PostError { code: libc::ENOMEM, ..error },
                _ => error,
            }),
            None => self.ends[end].qp.post_recv(link(&mut requests)),
        };
        note!("post_recv of {} to end {end}: {result:?}", lists.len());
        let taken = result.map_or_else(|error| error.index.unwrap_or(0), |()| lists.len());
        (0..taken)
            .for_each(|_| cover(if self.srq.is_some() { "receives through an SRQ" } else { "receives" }));
        *self.credits(end) += taken;
        result.is_ok()
    }

    /// Posts a list, and says how many of its requests were taken.
    pub fn post(&mut self, end: usize, list: &[SendRequest], builder: bool) -> usize {
        for wanted in list {
            let lengths: Vec<_> = wanted.sges.iter().map(|sge| sge.raw().length).collect();
            note!(
                "request {:#x}: opcode {}, flags {:#x}, sges {lengths:?}",
                wanted.id,
                wanted.op().opcode(),
                wanted.flags
            );
        }
        let (qp, device) = (self.ends[end].qp.clone(), self.player.device);
        let taken = if builder {
            let (forms, abort) = (self.random.u64(..), self.random.u8(..16) == 0);
            let result =
                device.posting(&qp, list.len() == 1 && !abort, || self.build(end, list, forms, abort));
            let done = outcome(if abort { "wr_abort" } else { "wr_complete" }, result).is_some();
            if abort {
                cover("aborted batches");
            }
            if done && !abort { list.len() } else { 0 }
        } else {
            let result = device.posting(&qp, list.len() == 1, || self.post_list(end, list));
            note!("post_send to end {end}: {result:?}");
            result.map_or_else(|error| error.index.unwrap_or(0), |()| list.len())
        };
        for wanted in &list[..taken] {
            wanted.cover(if builder { "wr_*" } else { "post_send" }, self.spec.kind);
            let credits = self.credits(1 - end);
            *credits = credits.saturating_sub(wanted.uses_a_receive().into());
        }
        self.ends[end].queued += taken as u32;
        if taken < list.len() {
            // The signaled request of a run may be among those that were not taken.
            self.ends[end].unsignaled = u32::MAX;
        }
        taken
    }

    fn post_list(&self, end: usize, list: &[SendRequest]) -> Result<(), PostError> {
        let mut requests = Vec::new();
        for wanted in list {
            let mut request = SendWr::new(wanted.id, wanted.op(), &wanted.sges).flags(wanted.flags);
            if let Some(ah) = &self.ah {
                request = request.to(ah, self.ends[1 - end].qp.number(), wanted.qkey);
            }
            request = self.xrc_srq_number.map_or(request, |number| request.to_srq(number));
            // SAFETY: a spoiled request names no more memory than before.
            (wanted.spoil)(unsafe { request.raw_mut() });
            requests.push(request);
        }
        self.ends[end].qp.post_send(link(&mut requests))
    }

    /// Builds a batch. Each bit of `forms` chooses between two equal ways to say something.
    fn build(&self, end: usize, list: &[SendRequest], mut forms: u64, abort: bool) -> std::io::Result<()> {
        let Ok(qp) = self.ends[end].qp.extended() else {
            // Stock mlx4 has no builder. A list is the same, except that it can be taken in part.
            return if abort { Ok(()) } else { Ok(self.post_list(end, list)?) };
        };
        let mut coin = || {
            forms = forms.rotate_right(1);
            forms & 1 == 0
        };
        let mut batch = qp.start();
        for wanted in list {
            batch.request(wanted.id, wanted.flags & !IBV_SEND_INLINE, wanted.op());
            if matches!(wanted.op(), Op::Bind(_) | Op::LocalInvalidate(_)) {
                continue;
            }
            let address = |batch: &mut Batch| {
                self.ah.iter().for_each(|ah| _ = batch.to(ah, self.ends[1 - end].qp.number(), wanted.qkey));
                self.xrc_srq_number.iter().for_each(|&number| _ = batch.to_srq(number));
            };
            let address_first = coin();
            if address_first {
                address(&mut batch);
            }
            match (wanted.flags & IBV_SEND_INLINE != 0, &wanted.sges[..], coin()) {
                (true, &[sge], true) => batch.inline(sge),
                (true, sges, _) => batch.inline_list(sges),
                (false, &[sge], true) => batch.sge(sge),
                (false, sges, _) => batch.sge_list(sges),
            };
            if !address_first {
                address(&mut batch);
            }
        }
        self.player.device.batch_built();
        if abort { Ok(()) } else { batch.complete() }
    }
}
