//! The receiving end of a connection, played by the process that sends.

use zerocopy::IntoBytes;

use super::Engine;
use super::requester::Message;
use crate::device::{
    Atomic, Completion, Dma, Failure, Host, ImmOrInvalidate, Operation, PacketSource, Receive, Remote,
    ResponderAccess, Sge, Span, Work,
};
use crate::fabric::{
    Access, CACHE_LINE_BYTES, Counter, Event, Extent, Footprint, PSN_MASK, ProcessId, QpState, Transport,
    mtu_bytes,
};
use crate::{Errno, Few, WqeBytes};

/// A read of up to this size is over sooner than the fabric could be unlocked and locked again.
const SHORT_READ_BYTES: usize = 4096;

/// Why a request was not carried out.
#[derive(Clone, Copy)]
pub(super) enum Nak {
    /// Nothing came back.
    Silence,
    /// The responder has no receive, and asks for the delay that `timer` stands for.
    NotReady {
        timer: u8,
    },
    Failed(Failure),
}

impl From<Failure> for Nak {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// The QP that a message has reached, and the SRQ that it names or uses, or 0.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub qpn: u32,
    pub srq: u32,
    pub origin: PacketSource,
}

impl QpState {
    pub(super) fn receives(self) -> bool {
        matches!(self, Self::ReadyToReceive | Self::ReadyToSend | Self::Drained | Self::SendError)
    }
}

impl<H: Host> Engine<'_, H> {
    /// Carries a request of a connected QP to its peer, and acts on it there.
    pub(super) fn respond(&mut self, message: &Message) -> Result<(), Nak> {
        let target = self.find_peer(message).ok_or(Nak::Silence)?;
        self.count_arrival(message, target.qpn);
        let peer = &mut self.fabric.qps[target.qpn];
        let (peer_mtu, domain, device) = (mtu_bytes(peer.attributes.path_mtu), peer.xrc_domain, peer.device);
        if !peer.established {
            peer.established = true;
            if peer.state == QpState::ReadyToReceive {
                self.raise(target.qpn, Event::CommunicationEstablished);
            }
        }
        let mtu = mtu_bytes(self.fabric.qps[message.qpn].attributes.path_mtu);
        let in_domain = || {
            self.fabric
                .srqs
                .get(target.srq)
                .is_some_and(|srq| (srq.xrc_domain, srq.device) == (domain, device))
        };
        if mtu != peer_mtu && message.length > mtu.min(peer_mtu) || domain != 0 && !in_domain() {
            return Err(self.reject(target, Failure::RemoteInvalidRequest));
        }
        match message.request.operation {
            Operation::Send(extra) => self.receive(message, target, extra, &[])?,
            Operation::Write(remote, ImmOrInvalidate::None) => {
                return self.transfer(message, target, remote, Access::REMOTE_WRITE);
            }
            Operation::Write(remote, extra) => self.write_with_immediate(message, target, remote, extra)?,
            Operation::Read(remote) => return self.transfer(message, target, remote, Access::REMOTE_READ),
            Operation::Atomic(remote, atomic) => self.atomic(message, target, remote, atomic)?,
            Operation::Nop | Operation::Bind(_) | Operation::Invalidate(_) => {}
        }
        self.count_packets(message, target);
        Ok(())
    }

    #[inline(always)]
    fn count_packets(&mut self, message: &Message, target: Target) {
        let qp = &mut self.fabric.qps[message.qpn];
        let packets = message.length.div_ceil(mtu_bytes(qp.attributes.path_mtu)).max(1) as u32;
        let psn = (qp.send.psn + packets) & PSN_MASK;
        qp.send.psn = psn;
        self.fabric.qps[target.qpn].receive.psn = psn;
    }

    /// The peer, if the request gets there and, on a reliable transport, an answer can get back.
    fn find_peer(&self, message: &Message) -> Option<Target> {
        let (fabric, qp) = (&**self.fabric, &self.fabric.qps[message.qpn]);
        let qpn = fabric.qp_named(qp.attributes.dest_qp_num);
        let transport = if qp.transport == Transport::XrcSend { Transport::XrcReceive } else { qp.transport };
        let peer = fabric.qps.get(qpn).filter(|peer| peer.transport == transport && peer.state.receives())?;
        let link_mtu = fabric.route(qp.device, &qp.path, (peer.device, peer.attributes.port_num))?;
        (message.length.min(mtu_bytes(qp.attributes.path_mtu)) <= link_mtu).then_some(())?;
        (fabric.version(qp.device, &qp.path) == fabric.version(peer.device, &peer.path)).then_some(())?;
        if transport.is_reliable() {
            fabric.route(peer.device, &peer.path, (qp.device, qp.attributes.port_num))?;
            (peer.attributes.dest_qp_num == message.qpn && peer.receive.psn == qp.send.psn).then_some(())?;
        }
        let srq = if transport == Transport::XrcReceive { message.request.xrc_srq } else { peer.srq };
        Some(Target { qpn, srq, origin: self.origin(message.qpn, &qp.path)? })
    }

    /// Refuses a request that consumed no receive. On a reliable transport that ends the connection.
    fn reject(&mut self, target: Target, failure: Failure) -> Nak {
        // A QP that is its own peer fails when its send does.
        if self.fabric.qps[target.qpn].transport.is_reliable() && target.origin.qpn != target.qpn {
            let event =
                if failure == Failure::RemoteAccess { Event::QpAccessError } else { Event::QpRequestError };
            self.fail(target.qpn, Some(event));
        }
        failure.into()
    }

    /// What the requester sees of a failed copy, or `None` if the target's memory was at fault.
    fn requester_fault(&mut self, message: &Message, error: Errno) -> Option<Nak> {
        if error != Errno::FAULT {
            return Some(Nak::Silence);
        }
        let Ok(own) = self.host.memory(self.me) else { return Some(Nak::Silence) };
        let writing = message.request.operation.has_response();
        let faults = |span: &Span| span.address != Span::NOWHERE && !own.is_accessible(*span, writing);
        let in_requester = message.local.iter().any(faults);
        if self.host.is_strict() {
            self.host.copy_faulted(self.fabric, message.qpn, in_requester);
        }
        in_requester.then_some(Failure::LocalProtection.into())
    }

    fn nak_for_failed_copy(&mut self, message: &Message, target: Target, error: Errno) -> Nak {
        self.requester_fault(message, error).unwrap_or_else(|| self.reject(target, Failure::RemoteAccess))
    }

    /// The target's memory that an RDMA request names, if the QP and the key both allow it.
    #[inline(always)]
    fn check_remote(
        &mut self,
        message: &Message,
        target: Target,
        remote: Remote,
        right: Access,
    ) -> Result<(ProcessId, H::Memory, Span), Nak> {
        let peer = &self.fabric.qps[target.qpn];
        let domain = self.fabric.domain(target.qpn, if peer.xrc_domain == 0 { 0 } else { target.srq });
        let enabled = Access::from_bits_retain(peer.attributes.qp_access_flags).contains(right)
            && (right == Access::REMOTE_WRITE || peer.attributes.max_dest_rd_atomic > 0);
        let memory = self.host.memory(domain.owner).map_err(|_| Nak::Silence)?;
        if !enabled || right == Access::REMOTE_ATOMIC && !remote.address.is_multiple_of(8) {
            return Err(self.reject(target, Failure::RemoteInvalidRequest));
        }
        let sge = Sge { address: remote.address, length: message.length, key: remote.rkey };
        let span = self.fabric.remote_span(domain, sge, right);
        if self.host.is_strict() && message.length > 0 {
            let access =
                ResponderAccess::Remote { rkey: remote.rkey, span, writing: right != Access::REMOTE_READ };
            self.host.check_responder(self.fabric, message.qpn, domain.owner, access);
        }
        match span {
            Some(span) => Ok((domain.owner, memory, span)),
            // A request of no length names no memory.
            None if message.length == 0 => Ok((domain.owner, memory, Span { address: 0, length: 0 })),
            None => Err(self.reject_access(message, target)),
        }
    }

    /// Refuses a request for its rkey. A reliable write with immediate data fails the receive that it would have
    /// consumed, which then stands in for the asynchronous event.
    #[cold]
    fn reject_access(&mut self, message: &Message, target: Target) -> Nak {
        if let Operation::Write(_, extra @ ImmOrInvalidate::Immediate(_)) = message.request.operation
            && self.fabric.qps[target.qpn].transport.is_reliable()
            && let Ok((receive, _)) = self.take_receive(target)
        {
            let work = Work::Received { written: true, extra, origin: target.origin, srq: target.srq };
            let completion = Completion { work, ..Completion::of_receive(target.qpn, target.srq, &receive) };
            return self.fail_receive(target, &receive, completion, Failure::LocalAccess);
        }
        self.reject(target, Failure::RemoteAccess)
    }

    /// Completes a receive in error, fails its QP, and gives what the requester sees of that.
    #[cold]
    fn fail_receive(
        &mut self,
        target: Target,
        receive: &Receive,
        completion: Completion,
        failure: Failure,
    ) -> Nak {
        self.set_state(target.qpn, QpState::Error);
        self.complete_receive(
            target.srq,
            receive,
            &Completion { failure: Some(failure), data: &[], ..completion },
        );
        // A QP that is its own peer is flushed after its send has failed.
        if target.qpn != target.origin.qpn {
            self.fail(target.qpn, None);
        }
        Nak::Failed(match failure {
            Failure::LocalLength => Failure::RemoteInvalidRequest,
            Failure::LocalAccess => Failure::RemoteAccess,
            _ => Failure::RemoteOperation,
        })
    }

    /// Lets any copy of another process finish that conflicts with one between a message's buffers and `remote`.
    #[inline(always)]
    fn order_transfer(&mut self, message: &Message, owner: ProcessId, remote: &[Span]) {
        let (local, remote) = (Extent::covering(self.me, &message.local), Extent::covering(owner, remote));
        let (source, sink) =
            if message.request.operation.has_response() { (remote, local) } else { (local, remote) };
        self.host.order_transfer(self.fabric, Footprint { source, sink });
    }

    /// A read or a write that consumes no receive. The target's part is over before the copy, as it may be gone after.
    #[inline(always)]
    fn transfer(
        &mut self,
        message: &Message,
        target: Target,
        remote: Remote,
        right: Access,
    ) -> Result<(), Nak> {
        let (owner, mut memory, span) = self.check_remote(message, target, remote, right)?;
        let (peer, writes) = (&self.fabric.qps[target.qpn], right == Access::REMOTE_WRITE);
        let (started, psns) = (peer.started, (self.fabric.qps[message.qpn].send.psn, peer.receive.psn));
        self.count_packets(message, target);
        if writes {
            self.note_writer(target);
        } else if span.address == Span::NOWHERE {
            // The zeros come from this side.
            memory = self.host.memory(self.me).map_err(|_| Nak::Silence)?;
        } else if span.length <= SHORT_READ_BYTES {
            self.await_copies();
            let is_one_piece = message.local.len() == 1 && message.length <= CACHE_LINE_BYTES;
            let owner = self.fabric.owner_of_pinned(remote.rkey).filter(|_| is_one_piece);
            memory = owner.and_then(|owner| self.host.memory_for_short_read(owner)).unwrap_or(memory);
        }
        self.order_transfer(message, owner, &[span]);
        let (copied, abandoned) = self.host.copy_unlocked(
            self.fabric,
            #[inline(always)]
            // SAFETY: the rkey of a write, or the lkeys of a read, allow writing. No key is revoked during a copy.
            || unsafe {
                if writes {
                    memory.push(&message.local, &[span])
                } else {
                    memory.pull(&[span], &message.local)
                }
            },
        );
        if abandoned {
            self.recover();
        }
        copied.map_err(|error| {
            self.fabric.qps[message.qpn].send.psn = psns.0;
            if !self
                .fabric
                .qps
                .get(target.qpn)
                .is_some_and(|peer| peer.started == started && peer.state.receives())
            {
                return Nak::Silence;
            }
            self.fabric.qps[target.qpn].receive.psn = psns.1;
            self.nak_for_failed_copy(message, target, error)
        })
    }

    fn note_writer(&mut self, target: Target) {
        let owner = self.fabric.qps.owner(target.qpn);
        if let Some(owner) = owner.filter(|&owner| owner != self.me && owner != ProcessId::FABRIC) {
            self.host.writing_to(self.fabric, owner);
        }
    }

    fn write_with_immediate(
        &mut self,
        message: &Message,
        target: Target,
        remote: Remote,
        extra: ImmOrInvalidate,
    ) -> Result<(), Nak> {
        let (owner, memory, sink) = self.check_remote(message, target, remote, Access::REMOTE_WRITE)?;
        let (receive, _) = self.take_receive(target)?;
        self.order_transfer(message, owner, &[sink]);
        // SAFETY: the rkey allows writing.
        unsafe { memory.push(&message.local, &[sink]) }
            .map_err(|error| self.nak_for_failed_copy(message, target, error))?;
        self.note_writer(target);
        let work = Work::Received { written: true, extra, origin: target.origin, srq: target.srq };
        let (length, solicited) = (message.length as u32, message.request.solicited);
        let completion = Completion {
            work,
            length,
            solicited,
            ..Completion::of_receive(target.qpn, target.srq, &receive)
        };
        self.complete_receive(target.srq, &receive, &completion);
        Ok(())
    }

    /// The fabric's lock makes it atomic among NICs, but not against CPUs: `IBV_ATOMIC_HCA`.
    fn atomic(
        &mut self,
        message: &Message,
        target: Target,
        remote: Remote,
        atomic: Atomic,
    ) -> Result<(), Nak> {
        self.await_copies();
        let (_, memory, word) = self.check_remote(message, target, remote, Access::REMOTE_ATOMIC)?;
        let mut old = 0u64;
        // SAFETY: the sink is `old`.
        let exchanged = unsafe { memory.pull(&[word], &[Span::of_mut(old.as_mut_bytes())]) }.and_then(|()| {
            let new = match atomic {
                Atomic::CompareSwap { compare, .. } if compare != old => return Ok(()),
                Atomic::CompareSwap { swap, .. } => swap,
                Atomic::FetchAdd(addend) => old.wrapping_add(addend),
            };
            // SAFETY: the rkey allows atomics on this word.
            unsafe { memory.push(&[Span::of(new.as_bytes())], &[word]) }
        });
        exchanged.map_err(|error| self.nak_for_failed_copy(message, target, error))?;
        let own = self.host.memory(self.me).map_err(|_| Failure::LocalProtection)?;
        // SAFETY: the request's lkeys allow writing.
        Ok(unsafe { own.push(&[Span::of(old.as_bytes())], &message.local) }
            .map_err(|_| Failure::LocalProtection)?)
    }

    fn take_receive(&mut self, target: Target) -> Result<(Receive, H::Memory), Nak> {
        if let Some(found) = self.prefetched_receive(target.qpn) {
            return Ok(found);
        }
        let (receive, memory) = self.next_receive(target.qpn, target.srq).map_err(|_| Nak::Silence)?;
        if receive.is_none() {
            self.count(target.qpn, Counter::OutOfBuffer, 1);
        }
        let timer = self.fabric.qps[target.qpn].attributes.min_rnr_timer;
        Ok((receive.ok_or(Nak::NotReady { timer })?, memory))
    }

    /// The buffers of a receive that a message of `length` bytes fills.
    pub(super) fn buffers(
        &self,
        qpn: u32,
        srq: u32,
        receive: &Receive,
        length: u64,
    ) -> Result<Few<Span>, Failure> {
        let list = receive.scatter.as_ref().map_err(|fault| {
            let fault = format!("malformed receive WQE {}: {fault}", receive.index);
            self.report_fault(self.fabric.qps[qpn].device, "QP", qpn, fault);
            Failure::LocalOperation
        })?;
        self.fabric.scatter(self.fabric.domain(qpn, srq), list, length)
    }

    /// Whether a received message goes into its CQE.
    pub(super) fn arrives_in_cqe(&self, qpn: u32, srq: u32, length: u64) -> bool {
        let (qp, cq) = (&self.fabric.qps[qpn], &self.fabric.cqs[self.receive_cq(qpn, srq)]);
        length <= self.model(qp.device).room_in_cqe(qp, cq, true) as u64
    }

    /// Puts a send into the target's next receive, after the spans of `header`.
    pub(super) fn receive(
        &mut self,
        message: &Message,
        target: Target,
        extra: ImmOrInvalidate,
        header: &[Span],
    ) -> Result<(), Nak> {
        let Target { qpn, srq, origin } = target;
        let (receive, memory) = self.take_receive(target)?;
        let source: Few<_> = header.iter().chain(&message.local).copied().collect();
        let length = source.iter().map(|span| span.length as u64).sum();
        let (mut in_cqe, mut failure) = (WqeBytes::new(), None);
        let (owner, buffers) =
            (self.fabric.receive_owner(qpn, srq), self.buffers(qpn, srq, &receive, length));
        if self.host.is_strict()
            && let (Ok(sges), Ok(_) | Err(Failure::LocalProtection)) = (&receive.scatter, &buffers)
        {
            let access = ResponderAccess::Receive { qpn, srq, sges, filled: buffers.as_deref().ok() };
            self.host.check_responder(self.fabric, message.qpn, owner, access);
        }
        match buffers {
            Err(fault) => failure = Some(fault),
            Ok(sink) => {
                self.order_transfer(message, owner, &sink);
                let qp = &self.fabric.qps[qpn];
                let copied = if self.arrives_in_cqe(qpn, srq, length) {
                    // Only a program's own buffers need a system call, in case they are gone.
                    if header.is_empty() && message.copy_inline_data(&mut in_cqe) {
                        Ok(())
                    } else {
                        in_cqe.resize(length as usize, 0);
                        let sink = Span::of_mut(&mut in_cqe);
                        // SAFETY: the sink is `in_cqe`.
                        self.host.memory(self.me).and_then(|own| unsafe { own.pull(&source, &[sink]) })
                    }
                } else if length <= self.model(qp.device).room_in_receive(qp) as u64 {
                    let address = qp.receive.ring.entry(receive.index);
                    // SAFETY: the provider has agreed that a message which fits comes over its receive WQE.
                    unsafe { memory.push(&source, &[Span { address, length: length as usize }]) }
                } else {
                    // SAFETY: the receive's lkeys allow writing.
                    unsafe { memory.push(&source, &sink) }
                };
                if let Err(error) = copied {
                    self.requester_fault(message, error).map_or(Ok(()), Err)?;
                    failure = Some(Failure::LocalProtection);
                }
            }
        }
        if let (None, ImmOrInvalidate::Invalidate(key)) = (failure, extra) {
            let domain = self.fabric.domain(qpn, if self.fabric.qps[qpn].xrc_domain == 0 { 0 } else { srq });
            failure = self.keys_mut().invalidate(domain, key).map_or(Some(Failure::LocalAccess), |()| None);
        }
        let (work, solicited) =
            (Work::Received { written: false, extra, origin, srq }, message.request.solicited);
        let completion = Completion {
            qpn,
            work,
            index: receive.index,
            failure,
            length: length as u32,
            solicited,
            data: &in_cqe,
        };
        if let Some(failure) = failure {
            return Err(self.fail_receive(target, &receive, completion, failure));
        }
        self.complete_receive(srq, &receive, &completion);
        Ok(())
    }
}
