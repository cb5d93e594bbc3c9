//! `ibv_post_send`.
//!
//! [`Qp::post_list`] takes any list, and is the one to read. The quick paths run the same encoder, with what they know of
//! a request as constants. At the first request that is not of their kind, they hand the batch over to it.

use std::iter::once;

use ferroce_verbs_abi::*;

use super::sq::{Batch, Refused, Sq};
use super::{BadWr, Mr, Qp, QpBase};
use crate::ffi::{Load, SendWr, Sge, Transport};
use crate::hw::{Guard, align_function, rarely};
use crate::nic::{Api, Nic, Request, SendQueue};
use crate::queue::Opcodes;
use crate::report::{Level, last, tell};
use crate::{Error, Refusal, Result, refuse};

type Wr<'a, N> = SendWr<'a, <N as Nic>::Address>;

// The bits of a quick path's `KIND`. With none it is for a lone request of one SGE, on a connected QP.
/// There may be more requests than one.
const LIST: u8 = 1;
/// Each has one piece of inline data.
const INLINE: u8 = 2;
/// The QP is a UD QP.
const DATAGRAM: u8 = 4;

/// The length of a request's data.
#[inline(always)]
fn total_length(sges: &[ibv_sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_send`, which returns an errno. A failure leaves the request that it is about in `bad_wr`, and those
    /// before it are posted.
    #[inline(never)]
    pub fn post_send(&self, first: Wr<'_, N>, bad_wr: BadWr<'_, ibv_send_wr>) -> i32 {
        self.post_list(None, first, bad_wr)
    }

    /// Posts the requests from `wr` on. A quick path that hands over gives its `guard`, and has staged its batch.
    #[inline(always)]
    fn post_list(
        &self,
        guard: Option<Guard<'_, Sq<N>>>,
        mut wr: Wr<'_, N>,
        bad_wr: BadWr<'_, ibv_send_wr>,
    ) -> i32 {
        let (mut batch, mut sq) = match guard {
            Some(sq) => (sq.staged.batch, sq),
            None => {
                let sq = self.lock_sq();
                (self.begin_batch(&sq), sq)
            }
        };
        let errno = loop {
            if let Err(refusal) = self.append(&mut sq, &mut batch, wr) {
                sq.count_turn();
                bad_wr.into_iter().for_each(|bad_wr| *bad_wr = wr.as_ptr());
                break self.refuse_request(&mut sq, wr, refusal);
            }
            let Some(next) = wr.next() else { break 0 };
            wr = next;
        };
        match batch.count() {
            0 => errno,
            _ => Some(self.publish(sq, &batch)).filter(|&failed| failed != 0).unwrap_or(errno),
        }
    }

    /// Checks a request, and adds its WQE to the batch.
    #[inline(always)]
    fn append(&self, sq: &mut Sq<N>, batch: &mut Batch<N>, wr: Wr<'_, N>) -> Result<(), Refusal> {
        let (request, sges) = (Request::new(wr, Load::ByField), wr.sges(sq.max_sge)?);
        let inline = (wr.is_inline() && !sges.is_empty()).then(|| total_length(sges));
        if inline.is_some_and(|length| length > sq.max_inline.into()) {
            return Err(Refusal::InlineTooLong);
        }
        sq.check_opcode(request.opcode, inline.is_some())?;
        self.admit(sq, batch.next)?;

        let encoder = &mut sq.encoder;
        batch.position = if Opcodes::WITH_DATA.has(request.opcode) {
            let mut wqe = Default::default();
            encoder.begin_wqe(batch, &mut wqe, &request)?;
            if let Some(destination) = wr.destination()? {
                encoder.set_destination(batch, &mut wqe, destination);
            }
            match inline {
                Some(length) => encoder.set_inline_data(
                    batch,
                    &mut wqe,
                    wr.transport(),
                    length as u32,
                    wr.inline_pieces(),
                )?,
                None => {
                    encoder.set_sges(batch, &mut wqe, request.kind(), Sge::load_all(sges, Load::ByField))?
                }
            }
            encoder.end_wqe(batch, wqe)
        } else {
            encoder.write_without_data(batch, &request)?
        };
        batch.next = batch.next.wrapping_add(1);
        Ok(())
    }

    #[inline(never)]
    fn refuse_request(&self, sq: &mut Sq<N>, wr: Wr<'_, N>, refusal: Refusal) -> i32 {
        let size = match refusal {
            Refusal::InlineTooLong => total_length(wr.sges(sq.max_sge).unwrap_or_default()) as i64,
            _ => wr.num_sge().into(),
        };
        self.refuse_send(sq, Refused { refusal, wr_id: wr.wr_id(), opcode: wr.opcode(), size }, Api::PostSend)
    }

    /// Posts the request of an `ibv_bind_mw`.
    pub(super) fn post_bind(&self, wr: Wr<'_, N>, region: Option<&Mr<N>>) -> Result<()> {
        if wr.bind().is_ok_and(|bind| bind.access & IBV_ACCESS_ZERO_BASED != 0) {
            return Err(refuse!(
                self.base.context.device,
                libc::EINVAL,
                "a window of type 1 cannot be zero-based."
            ));
        }
        region.map(Mr::check_bindable).transpose()?;
        match self.post_send(wr, None) {
            0 => Ok(()),
            errno => {
                // The refusal of the request explains this verb too.
                last::set_pending(true);
                Err(Error(errno))
            }
        }
    }
}

/// The quick paths, for sends, writes and reads by the thread that has the lock's bias.
impl<N: Nic> Qp<N> {
    /// [`Self::post_send`] for an RC or UC QP, on a CPU that runs tuned code. It posts a lone request of one SGE itself.
    ///
    /// # Safety
    /// The CPU [`crate::runs_tuned_code`].
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn post_send_connected(&self, first: Wr<'_, N>, bad_wr: BadWr<'_, ibv_send_wr>) -> i32 {
        let Some(sq) = self.sq.lock.lock_if_owner() else {
            rarely();
            return self.post_list_tuned(None, first, bad_wr);
        };
        match (first.next().is_some(), first.is_inline()) {
            (false, false) => self.post_quickly::<0>(sq, first, bad_wr),
            (false, true) => self.post_apart::<INLINE>(sq, first, bad_wr),
            (true, false) => self.post_apart::<LIST>(sq, first, bad_wr),
            (true, true) => self.post_apart::<{ LIST | INLINE }>(sq, first, bad_wr),
        }
    }

    /// [`Self::post_send`] for the other types of QP, on a CPU that runs tuned code.
    ///
    /// # Safety
    /// The CPU [`crate::runs_tuned_code`].
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    pub fn post_send_unconnected(&self, first: Wr<'_, N>, bad_wr: BadWr<'_, ibv_send_wr>) -> i32 {
        let guard =
            if first.transport() == Transport::Datagram { self.sq.lock.lock_if_owner() } else { None };
        match guard {
            Some(sq) if first.is_inline() => {
                self.post_apart::<{ DATAGRAM | LIST | INLINE }>(sq, first, bad_wr)
            }
            Some(sq) => self.post_apart::<{ DATAGRAM | LIST }>(sq, first, bad_wr),
            None => self.post_list_tuned(None, first, bad_wr),
        }
    }

    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn post_list_tuned(
        &self,
        guard: Option<Guard<'_, Sq<N>>>,
        wr: Wr<'_, N>,
        bad_wr: BadWr<'_, ibv_send_wr>,
    ) -> i32 {
        align_function();
        // The first arm gets an instance without the branches for destinations.
        match wr.transport() {
            Transport::Connected => self.post_list(guard, wr.as_connected(), bad_wr),
            _ => self.post_list(guard, wr, bad_wr),
        }
    }

    /// Keeps a quick path in a function of its own, so that the commonest need not save registers for it.
    #[inline(never)]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn post_apart<const KIND: u8>(
        &self,
        sq: Guard<'_, Sq<N>>,
        wr: Wr<'_, N>,
        bad_wr: BadWr<'_, ibv_send_wr>,
    ) -> i32 {
        align_function();
        self.post_quickly::<KIND>(sq, wr, bad_wr)
    }

    /// Posts requests of this `KIND`, and hands any others over.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn post_quickly<const KIND: u8>(
        &self,
        mut sq: Guard<'_, Sq<N>>,
        wr: Wr<'_, N>,
        bad_wr: BadWr<'_, ibv_send_wr>,
    ) -> i32 {
        match self.write_quickly::<KIND>(&mut sq, wr) {
            Ok(()) => {
                drop(sq);
                self.flush_if_failed(0)
            }
            Err(Some(rest)) if KIND & LIST != 0 => self.post_list_tuned(Some(sq), rest, bad_wr),
            // A lone request starts afresh, which saves keeping its batch in registers.
            Err(Some(wr)) => {
                drop(sq);
                self.post_list_tuned(None, wr, bad_wr)
            }
            Err(None) => self.publish_any_staged(sq),
        }
    }

    /// Writes and publishes requests of this `KIND`. If it gets no further, it stages the batch, and returns the first
    /// request that it has not written. As `sq` is an argument, the compiler knows that no store to a ring changes it.
    #[inline]
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,bmi2,movbe"))]
    fn write_quickly<'a, const KIND: u8>(
        &self,
        sq: &mut Sq<N>,
        wr: Wr<'a, N>,
    ) -> Result<(), Option<Wr<'a, N>>> {
        let (mut batch, is_list) = (self.begin_batch(sq), KIND & LIST != 0);
        let mut wr = if KIND & DATAGRAM == 0 { wr.as_connected() } else { wr.as_datagram() };
        // A lone request is often filled in just before the call, and a list long before.
        let load = if is_list && KIND & DATAGRAM == 0 { Load::Whole } else { Load::ByField };
        let rest = loop {
            if self.append_quickly::<KIND>(sq, &mut batch, Request::new(wr, load)).is_none() {
                rarely();
                break Some(wr);
            }
            match wr.next() {
                Some(next) if is_list => wr = next,
                _ if self.try_publish(sq, &batch).is_some() => return Ok(()),
                _ => break None,
            }
        };
        rarely();
        if is_list || rest.is_none() {
            sq.staged.batch = batch;
        }
        Err(rest)
    }

    /// [`Self::append`] for a request of this `KIND`. For any other, or one that would be refused, it returns None.
    #[inline(always)]
    fn append_quickly<const KIND: u8>(
        &self,
        sq: &mut Sq<N>,
        batch: &mut Batch<N>,
        request: Request<'_, N::Address>,
    ) -> Option<()> {
        let (wr, is_inline) = (request.wr, KIND & INLINE != 0);
        let opcodes = match KIND & DATAGRAM {
            0 if is_inline => IBV_WR_RDMA_WRITE..=IBV_WR_SEND_WITH_IMM,
            0 => IBV_WR_RDMA_WRITE..=IBV_WR_RDMA_READ,
            _ => IBV_WR_SEND..=IBV_WR_SEND_WITH_IMM,
        };
        let is_quick = opcodes.contains(&request.opcode) && request.opcode < sq.quick_opcodes;
        (is_quick && (request.flags & IBV_SEND_INLINE != 0) == is_inline).then_some(())?;
        self.admit(sq, batch.next).ok()?;
        let (encoder, mut wqe, destination) = (&mut sq.encoder, Default::default(), wr.destination().ok()?);
        if is_inline {
            let piece = wr.only_inline_piece(sq.max_inline)?;
            encoder.begin_wqe(batch, &mut wqe, &request).ok()?;
            // The call that copies longer data would take this loop's registers.
            (KIND != LIST | INLINE || piece.len() <= N::SendQueue::short_inline_room(&wqe) as usize)
                .then_some(())?;
            encoder.set_inline_data(batch, &mut wqe, wr.transport(), piece.len() as u32, once(piece)).ok()?;
        } else {
            let sge = Sge::load(wr.only_sge()?, request.load);
            sge.is_ordinary().then_some(())?;
            encoder.begin_wqe(batch, &mut wqe, &request).ok()?;
            encoder.set_sges(batch, &mut wqe, request.kind(), once(sge)).ok()?;
        }
        if let Some(destination) = destination {
            encoder.set_destination(batch, &mut wqe, destination);
        }
        (batch.position, batch.next) = (encoder.end_wqe(batch, wqe), batch.next.wrapping_add(1));
        Some(())
    }
}

impl<N: Nic> QpBase<N> {
    /// Refuses a list, of either kind, for a QP that was only opened. It returns an errno.
    #[cold]
    #[inline(never)]
    pub fn refuse_without_queues<Wr>(&self, first: &Wr, bad_wr: BadWr<'_, Wr>) -> i32 {
        bad_wr.into_iter().for_each(|bad_wr| *bad_wr = std::ptr::from_ref(first).cast_mut());
        let why = "it was only opened, in an XRC domain, and has no queues";
        tell(
            Level::Warn,
            format_args!(
                "{}: QP {:#x} cannot take a request: {why}.",
                self.context.device.name,
                self.qp_num()
            ),
        );
        // If a post knew the result, it would call this in place of jumping to it, and always set up a frame.
        std::hint::black_box(libc::EINVAL)
    }
}
