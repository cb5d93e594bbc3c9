//! What a port counts.

use zerocopy::FromZeros;

use super::{Port, ProcessId};

/// A counter of a port. Bytes are those of payloads, without headers.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Counter {
    // The first eight, which healthy traffic changes, fill one cache line.
    /// The bytes in the requests that the port's QPs have carried out.
    CarriedBytes,
    TxBytes,
    TxPackets,
    RxBytes,
    RxPackets,
    RxWrites,
    RxReads,
    RxAtomics,
    /// Messages that found no receive.
    OutOfBuffer,
    RnrNaksReceived,
    AckTimeouts,
    /// Sends that completed with an error. The next five are among them.
    SendErrors,
    SendFlushes,
    RemoteAccessErrors,
    RemoteInvalidRequests,
    RetriesExceeded,
    RnrRetriesExceeded,
    /// Receives that completed with an error. The next two are among them.
    ReceiveErrors,
    ReceiveFlushes,
    ReceiveLengthErrors,
    LinkDowned,
}

/// The part of each of a port's counters that some processes have counted.
#[derive(Clone, Copy, FromZeros)]
#[repr(align(64))]
pub(crate) struct CounterShard([u64; Counter::LinkDowned as usize + 1]);

impl CounterShard {
    #[inline(always)]
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter as usize] += amount;
    }
}

/// Processes count in separate shards, so that they seldom share a cache line.
#[derive(FromZeros)]
pub(super) struct Counters([CounterShard; 8]);

impl Port {
    /// The value of a counter.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.counters.0.iter().map(|shard| shard.0[counter as usize]).sum()
    }

    #[inline(always)]
    pub(crate) fn counters_for(&mut self, process: ProcessId) -> &mut CounterShard {
        let shards = &mut self.counters.0;
        &mut shards[process.slot() % shards.len()]
    }
}
