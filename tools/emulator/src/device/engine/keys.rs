//! Memory protection: keys, bounds, rights and windows.

use crate::Few;
use crate::device::{Bind, Failure, Sge, Span};
use crate::fabric::{Access, Key, KeyKind, ProcessId, State};

/// On whose behalf a key is used.
#[derive(Clone, Copy)]
pub(super) struct Domain {
    pub owner: ProcessId,
    pub pd: u32,
    pub qpn: u32,
    pub null_key: Option<u32>,
}

impl State {
    /// The region or window that has this key now.
    pub fn key(&self, value: u32) -> Option<&Key> {
        self.keys.get(value >> 8).filter(|key| key.tag == value as u8)
    }

    /// Whose region a key names, if a card would have pinned its pages.
    pub(crate) fn owner_of_pinned(&self, value: u32) -> Option<ProcessId> {
        self.key(value)
            .filter(|key| key.kind == KeyKind::Region && !key.access.contains(Access::ON_DEMAND))?;
        self.keys.owner(value >> 8)
    }

    /// Whose memory a QP receives into, from its own queue or from an SRQ.
    #[inline(always)]
    pub(super) fn receive_owner(&self, qpn: u32, srq: u32) -> ProcessId {
        if srq == 0 { self.qps.owner(qpn) } else { self.srqs.owner(srq) }.unwrap_or(ProcessId::NONE)
    }

    /// The domain of a QP, or for a receive from an SRQ, of that SRQ.
    #[inline(always)]
    pub(super) fn domain(&self, qpn: u32, srq: u32) -> Domain {
        let qp = &self.qps[qpn];
        let pd = if srq == 0 { qp.pd } else { self.srqs[srq].pd };
        let null_key = self.device(qp.device).model().identity().null_key;
        Domain { owner: self.receive_owner(qpn, srq), pd, qpn, null_key }
    }

    fn key_in(&self, domain: Domain, value: u32) -> Option<&Key> {
        self.key(value).filter(|key| key.pd == domain.pd && self.keys.owner(value >> 8) == Some(domain.owner))
    }

    /// The memory behind an SGE of a WQE.
    pub(super) fn local_span(&self, domain: Domain, sge: Sge, writing: bool) -> Option<Span> {
        let length = sge.length as usize;
        if Some(sge.key) == domain.null_key || length == 0 {
            return Some(Span { address: Span::NOWHERE, length });
        }
        let key = self.key_in(domain, sge.key).filter(|key| !key.is_window())?;
        let address = key.translate(sge.address, sge.length)?;
        (!writing || key.access.contains(Access::LOCAL_WRITE)).then_some(Span { address, length })
    }

    /// The memory behind an SGE of one of a QP's send WQEs, if its lkey allows the access.
    pub fn send_span(&self, qpn: u32, sge: Sge, writing: bool) -> Option<Span> {
        self.local_span(self.domain(qpn, 0), sge, writing)
    }

    /// The memory that a peer's request names.
    #[inline]
    pub(super) fn remote_span(&self, domain: Domain, sge: Sge, right: Access) -> Option<Span> {
        // perftest gives its peer the null region's lkey as an rkey.
        if Some(sge.key) == domain.null_key && right != Access::REMOTE_ATOMIC {
            return Some(Span { address: Span::NOWHERE, length: sge.length as usize });
        }
        let key = self.key_in(domain, sge.key).filter(|key| key.access.contains(right))?;
        let address = key.translate(sge.address, sge.length)?;
        match key.kind {
            KeyKind::WindowType2 if key.qpn != domain.qpn => None,
            KeyKind::WindowType1 | KeyKind::WindowType2 => {
                self.local_span(domain, Sge { address, key: key.region, ..sge }, right != Access::REMOTE_READ)
            }
            _ => Some(Span { address, length: sge.length as usize }),
        }
    }

    /// The first `length` bytes of a receive's buffers.
    pub(super) fn scatter(
        &self,
        domain: Domain,
        list: &[Sge],
        mut length: u64,
    ) -> Result<Few<Span>, Failure> {
        if list.iter().map(|sge| sge.length).sum::<u64>() < length {
            return Err(Failure::LocalLength);
        }
        let checks_whole = self.device(self.qps[domain.qpn].device).model().identity().checks_whole_sges;
        let used = list.iter().map(|sge| {
            let filled = sge.length.min(length);
            length -= filled;
            let checked =
                Sge { length: if checks_whole && filled > 0 { sge.length } else { filled }, ..*sge };
            let span = self.local_span(domain, checked, true).ok_or(Failure::LocalProtection)?;
            Ok(Span { length: filled as usize, ..span })
        });
        used.collect()
    }

    pub(super) fn bind(&mut self, domain: Domain, bind: Bind) -> Option<()> {
        let number = bind.window >> 8;
        let window = *self.key_in(domain, self.keys.get(number)?.value(number))?;
        let kind = if bind.type2 { KeyKind::WindowType2 } else { KeyKind::WindowType1 };
        // A type 2 window must be invalidated before it is bound again.
        (window.kind == kind && !(bind.type2 && window.region != 0)).then_some(())?;
        let mut bound = Key { tag: bind.tag, ..unbound(window) };
        if bind.region.length > 0 {
            self.key_in(domain, bind.region.key).filter(|region| region.access.contains(Access::BIND))?;
            self.local_span(
                domain,
                bind.region,
                bind.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            )?;
            let Sge { address: target, length, key: region } = bind.region;
            bound = Key {
                access: bind.access,
                start: bind.start,
                length,
                target,
                region,
                qpn: domain.qpn,
                ..bound
            };
        }
        self.keys[number] = bound;
        Some(())
    }

    /// Only a type 2 window can be invalidated, and only through the QP that bound it.
    pub(super) fn invalidate(&mut self, domain: Domain, value: u32) -> Option<()> {
        let window = *self.key_in(domain, value).filter(|key| key.kind == KeyKind::WindowType2)?;
        (window.region == 0 || window.qpn == domain.qpn).then(|| self.keys[value >> 8] = unbound(window))
    }
}

fn unbound(window: Key) -> Key {
    Key { access: Access::empty(), length: 0, region: 0, qpn: 0, ..window }
}
