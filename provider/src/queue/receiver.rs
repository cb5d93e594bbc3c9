//! Finds the receive that a CQE is for.

use std::sync::atomic::Ordering::Relaxed;

use super::{Entry, Ledger, Origin, Shared, Slot, Sources, expect};
use crate::nic::Nic;

/// The queue that a receive came from.
#[allow(missing_docs)]
pub enum Receiver<N: Nic> {
    Own(&'static Origin<N>),
    Shared(&'static Shared<N>),
}

impl<N: Nic> Clone for Receiver<N> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<N: Nic> Copy for Receiver<N> {}

impl<N: Nic> Receiver<N> {
    /// That of the QP, if it is one of ours, and otherwise the XRC SRQ with this key.
    #[inline(always)]
    pub fn of(
        sources: &Sources<N>,
        qp: Option<&'static Origin<N>>,
        xrc_key: impl FnOnce() -> u32,
    ) -> Option<Self> {
        Self::own(qp).or_else(|| Self::shared(sources, qp, xrc_key))
    }

    /// The same if it is no SRQ.
    #[inline(always)]
    pub fn own(qp: Option<&'static Origin<N>>) -> Option<Self> {
        qp.filter(|origin| origin.shared.is_none()).map(Self::Own)
    }

    /// The same if it is one.
    #[inline(always)]
    pub fn shared(
        sources: &Sources<N>,
        qp: Option<&'static Origin<N>>,
        xrc_key: impl FnOnce() -> u32,
    ) -> Option<Self> {
        match qp {
            Some(origin) => origin.shared.map(Self::Shared),
            None => sources.xrc_srqs.get(xrc_key()).map(Self::Shared),
        }
    }

    /// The request at `place`, if a CQE may name that place.
    #[inline(always)]
    pub fn request(self, place: u32) -> Option<Posted> {
        match self {
            Self::Own(Origin { receive, known_receives, nic, .. }) => {
                let oldest = receive.retired();
                if oldest == known_receives.load(Relaxed) {
                    std::hint::cold_path();
                    let waiting = N::published_receives(nic).wrapping_sub(oldest as u16);
                    (waiting != 0)
                        .then(|| known_receives.store(oldest.wrapping_add(waiting.into()), Relaxed))?;
                }
                expect((place ^ oldest) & receive.entries.mask() == 0)?;
                Some(Posted::InOrder(receive, receive.entries.at(oldest)))
            }
            Self::Shared(srq) => srq.slots.request(place),
        }
    }
}

/// A receive that a CQE has named.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Posted {
    InOrder(&'static Ledger<()>, &'static Entry<()>),
    InSlot(&'static Entry<Slot>),
}

impl Posted {
    /// Its `wr_id`.
    #[inline(always)]
    pub fn id(self) -> u64 {
        match self {
            Self::InOrder(_, entry) => entry.id(),
            Self::InSlot(entry) => entry.id(),
        }
    }

    /// Gives its place back to the poster. Call it last.
    #[inline(always)]
    pub fn retire(self) {
        match self {
            Self::InOrder(ledger, _) => ledger.retire(ledger.retired().wrapping_add(1)),
            Self::InSlot(entry) => entry.release(),
        }
    }

    /// Does both.
    #[inline(always)]
    pub fn take(self) -> u64 {
        let id = self.id();
        self.retire();
        id
    }
}
