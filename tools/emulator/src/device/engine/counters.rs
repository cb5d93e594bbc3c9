//! Keeps the ports' counters.

use super::Engine;
use super::requester::Message;
use crate::device::{Completion, Failure, Host, Operation, Work};
use crate::fabric::{Counter, CounterShard, Transport, mtu_bytes};

impl<H: Host> Engine<'_, H> {
    /// Our share of the counters of a QP's port, if it has a port yet.
    #[inline(always)]
    fn counters_of(&mut self, qpn: u32) -> Option<&mut CounterShard> {
        let qp = &self.fabric.qps[qpn];
        let (device, port) = (usize::from(qp.device), usize::from(qp.attributes.port_num).wrapping_sub(1));
        Some(self.fabric.devices.get_mut(device)?.ports.get_mut(port)?.counters_for(self.me))
    }

    /// Adds to a counter of a QP's port.
    #[inline(always)]
    pub(super) fn count(&mut self, qpn: u32, counter: Counter, amount: u64) {
        if let Some(counters) = self.counters_of(qpn) {
            counters.add(counter, amount);
        }
    }

    /// The bytes and packets of a message's data.
    #[inline(always)]
    fn data_on_the_wire(&self, message: &Message) -> (u64, u64) {
        let qp = &self.fabric.qps[message.qpn];
        let shift = mtu_bytes(qp.attributes.path_mtu).trailing_zeros();
        let further =
            if qp.transport == Transport::Ud { 0 } else { message.length.saturating_sub(1) >> shift };
        (message.length, 1 + further)
    }

    /// The bytes and packets of a request. The data of a read are in its response.
    #[inline(always)]
    fn request_on_the_wire(&self, message: &Message) -> (u64, u64) {
        if let Operation::Read(_) = message.request.operation {
            (0, 1)
        } else {
            self.data_on_the_wire(message)
        }
    }

    #[inline(always)]
    fn count_tx(&mut self, qpn: u32, (bytes, packets): (u64, u64)) {
        if let Some(counters) = self.counters_of(qpn) {
            counters.add(Counter::TxBytes, bytes);
            counters.add(Counter::TxPackets, packets);
        }
    }

    #[inline(always)]
    fn count_rx(&mut self, qpn: u32, (bytes, packets): (u64, u64)) {
        if let Some(counters) = self.counters_of(qpn) {
            counters.add(Counter::RxBytes, bytes);
            counters.add(Counter::RxPackets, packets);
        }
    }

    /// Counts one transmission of a request.
    #[inline(always)]
    pub(super) fn count_departure(&mut self, message: &Message) {
        self.count_tx(message.qpn, self.request_on_the_wire(message));
    }

    /// Counts a request that has reached the QP `responder`, and the response that a read or an atomic asks for.
    #[inline(always)]
    pub(super) fn count_arrival(&mut self, message: &Message, responder: u32) {
        self.count_rx(responder, self.request_on_the_wire(message));
        let kind = match message.request.operation {
            Operation::Write(..) => Counter::RxWrites,
            Operation::Read(_) => Counter::RxReads,
            Operation::Atomic(..) => Counter::RxAtomics,
            _ => return,
        };
        self.count(responder, kind, 1);
        if kind != Counter::RxWrites {
            let response = self.data_on_the_wire(message);
            self.count_tx(responder, response);
            self.count_rx(message.qpn, response);
        }
    }

    #[cold]
    pub(super) fn count_error(&mut self, completion: &Completion, failure: Failure) {
        let is_send = matches!(completion.work, Work::Sent { .. });
        self.count(completion.qpn, if is_send { Counter::SendErrors } else { Counter::ReceiveErrors }, 1);
        let kind = match (is_send, failure) {
            (true, Failure::Flushed) => Counter::SendFlushes,
            (true, Failure::RemoteAccess) => Counter::RemoteAccessErrors,
            (true, Failure::RemoteInvalidRequest) => Counter::RemoteInvalidRequests,
            (true, Failure::RetriesExceeded) => Counter::RetriesExceeded,
            (true, Failure::RnrRetriesExceeded) => Counter::RnrRetriesExceeded,
            (false, Failure::Flushed) => Counter::ReceiveFlushes,
            (false, Failure::LocalLength) => Counter::ReceiveLengthErrors,
            _ => return,
        };
        self.count(completion.qpn, kind, 1);
    }
}
