//! The sending end: runs a send queue, and retries what was not answered.

use smallvec::smallvec;

use super::Engine;
use super::responder::Nak;
use crate::device::{DataSegment, Failure, Host, Operation, Request, Span, Step, Wqe};
use crate::fabric::{Counter, QpState, State, Transport};
use crate::{Few, WqeBytes};

/// The delay that each value of the RNR timer stands for, in units of 10 µs.
const RNR_DELAYS: [u32; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048,
    3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];
const RETRY_FOREVER: u8 = 7;
/// The unit of the acknowledgement timeout, in nanoseconds.
const TIMEOUT_UNIT: u64 = 4096;

/// A request on its way, with its data located.
pub(super) struct Message<'a> {
    pub qpn: u32,
    pub request: &'a Request,
    /// In this process: the source of a send or write, or the sink of a read or atomic.
    pub local: Few<Span>,
    pub length: u64,
    wqe_bytes: &'a [u8],
}

impl Message<'_> {
    /// Adds its data to `all`, and says whether the WQE holds all of that.
    pub fn copy_inline_data(&self, all: &mut WqeBytes) -> bool {
        self.request.data.iter().all(|piece| {
            let DataSegment::Inline(range) = piece else { return false };
            all.extend_from_slice(&self.wqe_bytes[range.clone()]);
            true
        })
    }
}

impl<H: Host> Engine<'_, H> {
    /// Runs a QP of ours until its queue is empty or must wait.
    pub fn run_send_queue(&mut self, qpn: u32) {
        if !self.owns_qp(qpn) || !self.host.runs_sends() {
            return;
        }
        loop {
            let qp = &self.fabric.qps[qpn];
            if qp.state != QpState::ReadyToSend {
                return self.flush_if_automatic(qpn);
            }
            if qp.retries.due != 0 && crate::now() < qp.retries.due {
                return;
            }
            let (counter, Some(wqe)) = (qp.send.cursor.consumer, self.next_send(qpn)) else { return };
            if self.host.is_strict() {
                match self.host.next_step(self.fabric, qpn, &wqe) {
                    Step::Wait => return,
                    Step::Execute => {}
                    Step::Complete => {
                        self.finish_send(qpn, &wqe, None, &[]);
                        continue;
                    }
                }
            }
            let mut answer = WqeBytes::new();
            let outcome = self.check_wqe(qpn, &wqe).map_err(Nak::Failed).and_then(|request| {
                self.execute(qpn, (request, &wqe.bytes), &mut answer).map(|()| request.length())
            });
            // A peer may have failed the QP, and flushed the request, once its copy was over.
            if self.fabric.qps[qpn].send.cursor.consumer != counter {
                continue;
            }
            let failure = match outcome {
                Ok(length) => {
                    self.count(qpn, Counter::CarriedBytes, length);
                    // A response must not land before its completion.
                    let is_one_way = |request: &Request| !request.operation.has_response();
                    if self.host.is_strict()
                        && wqe.request.as_ref().is_ok_and(is_one_way)
                        && self.host.delays_completion(self.fabric, qpn)
                    {
                        return;
                    }
                    None
                }
                Err(Nak::Failed(failure)) => Some(failure),
                Err(nak) => match self.retry(qpn, nak) {
                    Ok(()) => return,
                    Err(failure) => Some(failure),
                },
            };
            self.finish_send(qpn, &wqe, failure, &answer);
        }
    }

    #[inline]
    pub(super) fn finish_send(&mut self, qpn: u32, wqe: &Wqe, failure: Option<Failure>, answer: &[u8]) {
        let qp = &self.fabric.qps[qpn];
        if failure.is_some() && qp.state == QpState::ReadyToSend {
            self.set_state(qpn, if qp.transport.is_reliable() { QpState::Error } else { QpState::SendError });
        }
        self.complete_send(qpn, wqe, failure, if failure.is_some() { &[] } else { answer });
    }

    /// The request in a WQE, if it is well formed and the QP's transport has its operation.
    #[inline]
    pub(super) fn check_wqe<'a>(&self, qpn: u32, wqe: &'a Wqe) -> Result<&'a Request, Failure> {
        let qp = &self.fabric.qps[qpn];
        let fault = match &wqe.request {
            Err(fault) => fault.to_string(),
            Ok(request) => {
                let inline = request.data.iter().any(|piece| matches!(piece, DataSegment::Inline(_)));
                match (request.operation, qp.transport) {
                    (Operation::Read(_) | Operation::Atomic(..), _) if inline => {
                        "data is inline, but must be written".into()
                    }
                    (Operation::Nop | Operation::Send(_), _)
                    | (Operation::Write(..) | Operation::Bind(_) | Operation::Invalidate(_), Transport::Uc)
                    | (_, Transport::Rc | Transport::XrcSend) => return Ok(request),
                    (_, transport) => {
                        format!("opcode {:#x} does not exist on transport {transport:?}", wqe.opcode)
                    }
                }
            }
        };
        self.report_fault(
            qp.device,
            "QP",
            qpn,
            format!("malformed send WQE {}: {fault}", qp.send.cursor.consumer),
        );
        Err(Failure::LocalOperation)
    }

    /// Checks a request's length and keys.
    #[inline(always)]
    pub(super) fn locate<'a>(
        &self,
        qpn: u32,
        (request, wqe_bytes): (&'a Request, &'a [u8]),
    ) -> Result<Message<'a>, Failure> {
        let (domain, length) = (self.fabric.domain(qpn, 0), request.length());
        let limit = self.model(self.fabric.qps[qpn].device).identity().max_message;
        if length > limit.into() || matches!(request.operation, Operation::Atomic(..)) && length != 8 {
            return Err(Failure::LocalLength);
        }
        let writing = request.operation.has_response();
        let mut message = Message { qpn, request, local: Few::new(), length, wqe_bytes };
        for piece in &request.data {
            message.local.push(match piece {
                DataSegment::Pointer(sge) => {
                    self.fabric.local_span(domain, *sge, writing).ok_or(Failure::LocalProtection)?
                }
                DataSegment::Inline(range) => Span::of(&wqe_bytes[range.clone()]),
            });
        }
        Ok(message)
    }

    /// Whether the response to a read or atomic goes into its CQE.
    #[inline]
    pub(super) fn answers_in_cqe(&self, message: &Message) -> bool {
        let qp = &self.fabric.qps[message.qpn];
        let answered = message.request.operation.has_response();
        let room = || self.model(qp.device).room_in_cqe(qp, &self.fabric.cqs[qp.send_cq], false);
        answered && message.request.signaled && message.length <= room() as u64
    }

    /// The fabric, for changing a key that a copy may rest on.
    pub(super) fn keys_mut(&mut self) -> &mut State {
        self.await_copies();
        self.fabric
    }

    fn execute(
        &mut self,
        qpn: u32,
        (request, wqe_bytes): (&Request, &[u8]),
        answer: &mut WqeBytes,
    ) -> Result<(), Nak> {
        let domain = self.fabric.domain(qpn, 0);
        match request.operation {
            Operation::Nop => return Ok(()),
            Operation::Bind(bind) => {
                return Ok(self.keys_mut().bind(domain, bind).ok_or(Failure::WindowBind)?);
            }
            Operation::Invalidate(key) => {
                return Ok(self.keys_mut().invalidate(domain, key).ok_or(Failure::WindowBind)?);
            }
            _ => {}
        }
        let mut message = match self.locate(qpn, (request, wqe_bytes)) {
            Err(Failure::LocalProtection) if request.operation.has_response() => {
                return Err(self.execute_without_sink(qpn, request));
            }
            located => located?,
        };
        if self.answers_in_cqe(&message) {
            answer.resize(message.length as usize, 0);
            message.local = smallvec![Span::of_mut(answer)];
        }
        self.count_departure(&message);
        match (request.datagram, self.fabric.qps[qpn].transport) {
            (Some(datagram), _) => Ok(self.send_datagram(&message, datagram)?),
            // Nothing tells an unreliable sender of the other end's troubles.
            (_, Transport::Uc) => match self.respond(&message) {
                Err(Nak::Failed(Failure::LocalProtection)) => Err(Failure::LocalProtection.into()),
                _ => Ok(()),
            },
            _ => self.respond(&message),
        }
    }

    /// A read or an atomic with a bad lkey. A card needs that key only for the response, so the responder acts, or
    /// refuses, first.
    #[cold]
    fn execute_without_sink(&mut self, qpn: u32, request: &Request) -> Nak {
        let length = request.length();
        let local = smallvec![Span { address: Span::NOWHERE, length: length as usize }];
        let outcome = self.respond(&Message { qpn, request, local, length, wqe_bytes: &[] });
        outcome.err().unwrap_or(Failure::LocalProtection.into())
    }

    /// Schedules the next try of the request at the head of the queue, unless its tries are used up.
    fn retry(&mut self, qpn: u32, nak: Nak) -> Result<(), Failure> {
        match nak {
            Nak::NotReady { .. } => self.count(qpn, Counter::RnrNaksReceived, 1),
            // The first try that is not answered has yet to time out.
            _ => self.count(qpn, Counter::AckTimeouts, self.fabric.qps[qpn].retries.unanswered.min(1).into()),
        }
        let qp = &mut self.fabric.qps[qpn];
        let (attributes, retries) = (&qp.attributes, &mut qp.retries);
        let delay = match nak {
            Nak::NotReady { .. }
                if attributes.rnr_retry != RETRY_FOREVER && retries.not_ready >= attributes.rnr_retry =>
            {
                return Err(Failure::RnrRetriesExceeded);
            }
            Nak::NotReady { timer } => {
                (retries.not_ready, retries.unanswered) = (retries.not_ready.saturating_add(1), 0);
                u64::from(RNR_DELAYS[usize::from(timer) % 32]) * 10_000
            }
            // With no timeout, a lost request is never sent again.
            _ if attributes.timeout == 0 => {
                retries.due = u64::MAX;
                return Ok(());
            }
            _ if retries.unanswered > attributes.retry_cnt => return Err(Failure::RetriesExceeded),
            _ => {
                retries.unanswered += 1;
                TIMEOUT_UNIT << attributes.timeout
            }
        };
        let due = crate::now() + delay;
        retries.due = due;
        self.host.set_timer(due, qpn);
        Ok(())
    }
}
