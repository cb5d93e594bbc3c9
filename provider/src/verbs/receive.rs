//! `ibv_post_recv` and `ibv_post_srq_recv`.

use ferroce_verbs_abi::{ibv_qp_cap, ibv_recv_wr, ibv_sge};

use super::send::sges;
use super::{Qp, Srq};
use crate::device::Device;
use crate::heap::SlotsView;
use crate::nic::{Nic, ReceiveQueue, SharedQueue};
use crate::queue::{Api, Entry, Refusal, Window};
use crate::{Error, Result, explain};

/// The state behind a QP's receive lock.
pub(crate) struct Receiver<N: Nic> {
    pub window: Window,
    most_sges: u32,
    ledger: SlotsView<Entry<()>>,
    pub queue: N::ReceiveQueue,
}

impl<N: Nic> Receiver<N> {
    pub(super) fn new(queue: N::ReceiveQueue, ledger: SlotsView<Entry<()>>, sizes: &ibv_qp_cap) -> Self {
        Self { window: Window::new(sizes.max_recv_wr), most_sges: sizes.max_recv_sge, ledger, queue }
    }
}

/// Gives each request of a list to `write`, up to the first that is refused.
///
/// # Safety
/// `next` must be null or start a valid list.
#[inline(always)]
unsafe fn for_each<'a>(
    mut next: *mut ibv_recv_wr,
    most_sges: u32,
    mut write: impl FnMut(u64, &[ibv_sge]) -> std::result::Result<(), Refusal>,
) -> std::result::Result<(), (&'a ibv_recv_wr, Refusal)> {
    // SAFETY: the caller's promise.
    while let Some(wr) = unsafe { next.as_ref() } {
        // SAFETY: the caller's promise.
        let scatter = unsafe { sges(wr.sg_list, wr.num_sge as usize, most_sges) };
        scatter.and_then(|scatter| write(wr.wr_id, scatter)).map_err(|refusal| (wr, refusal))?;
        next = wr.next;
    }
    Ok(())
}

#[cold]
#[inline(never)]
fn explain<N: Nic>(
    device: &Device,
    qp: Option<u32>,
    most_sges: u32,
    (wr, refusal): (&ibv_recv_wr, Refusal),
    refused: Option<&mut *mut ibv_recv_wr>,
) -> Error {
    if let Some(refused) = refused {
        *refused = std::ptr::from_ref(wr).cast_mut();
    }
    explain::post::receive(device, qp, wr.num_sge, most_sges, refusal, N::errno(refusal, Api::PostReceive))
}

impl<N: Nic> Qp<N> {
    /// `ibv_post_recv`. A failure leaves the request that it is about in `refused`; those before it are posted.
    ///
    /// # Safety
    /// `first` must be null or start a valid list.
    #[inline(always)]
    pub unsafe fn post_receive(
        &self,
        first: *mut ibv_recv_wr,
        refused: Option<&mut *mut ibv_recv_wr>,
    ) -> Result<()> {
        let Some(queues) = &self.queues else { return Err(self.no_queues(first, refused)) };
        let (Receiver { window, most_sges, ledger, queue }, origin) =
            (&mut *queues.receiver.lock(), &queues.origin);
        let published = window.head;
        let mut next = published;
        let write = |id, scatter: &[ibv_sge]| {
            window.admit(next, || queue.retired(origin, published))?;
            queue.write(next, id, scatter)?;
            ledger.at(next).set_id(id);
            next = next.wrapping_add(1);
            Ok(())
        };
        // SAFETY: the caller's promise.
        let outcome = unsafe { for_each(first, *most_sges, write) };
        if next != published {
            window.head = next;
            queue.ring(next, origin)?;
        }
        outcome
            .map_err(|stop| explain::<N>(self.context.device, Some(self.number), *most_sges, stop, refused))
    }
}

impl<N: Nic> Srq<N> {
    /// `ibv_post_srq_recv`, with the rules of [`Qp::post_receive`].
    ///
    /// # Safety
    /// `first` must be null or start a valid list.
    #[inline(always)]
    pub unsafe fn post_receive(
        &self,
        first: *mut ibv_recv_wr,
        refused: Option<&mut *mut ibv_recv_wr>,
    ) -> Result<()> {
        let mut queue = self.shared.queue.lock();
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            for_each(first, self.most_sges, |id, scatter| queue.write(&self.shared.slots, id, scatter))
        };
        if !first.is_null() && !outcome.is_err_and(|(wr, _)| std::ptr::eq(wr, first)) {
            queue.ring();
        }
        outcome.map_err(|stop| explain::<N>(self.context.device, None, self.most_sges, stop, refused))
    }
}
