//! Reading the segments of WQEs, and receive queues.

use ferroce_kernel_abi::connectx::*;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::device::DmaRead;
use crate::device::model::ReceiveQueue;
use crate::device::{Atomic, DataSegment, ImmOrInvalidate, Malformed, Operation, Receive, Remote, Sge};
use crate::fabric::Cursor;
use crate::{Few, Result, WqeBytes};

/// A WQE, or its first blocks, as far as it has been read.
pub struct Segments<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl Segments<'_> {
    #[inline(always)]
    pub fn take<T: FromBytes>(&mut self, name: &'static str) -> Result<T, Malformed> {
        let (segment, _) = T::read_from_prefix(&self.bytes[self.at..])
            .map_err(|_| Malformed::new(name, "lies beyond the WQE's size"))?;
        self.at += size_of::<T>();
        Ok(segment)
    }

    #[inline(always)]
    fn remote(&mut self) -> Result<Remote, Malformed> {
        let segment: RemoteAddress = self.take("RemoteAddress")?;
        Malformed::expect("RemoteAddress.reserved", segment.reserved.get(), 0)?;
        Ok(Remote { address: segment.address.get(), rkey: segment.rkey.get() })
    }

    /// An operation that moves data, or does nothing, with the segments that it has before its data.
    #[inline(always)]
    pub fn operation(&mut self, opcode: u8, immediate: u32) -> Result<Operation, Malformed> {
        Ok(match opcode {
            opcode::NOP => Operation::Nop,
            opcode::SEND => Operation::Send(ImmOrInvalidate::None),
            opcode::SEND_IMMEDIATE => Operation::Send(ImmOrInvalidate::Immediate(immediate)),
            opcode::SEND_INVALIDATE => Operation::Send(ImmOrInvalidate::Invalidate(immediate)),
            opcode::WRITE => Operation::Write(self.remote()?, ImmOrInvalidate::None),
            opcode::WRITE_IMMEDIATE => {
                Operation::Write(self.remote()?, ImmOrInvalidate::Immediate(immediate))
            }
            opcode::READ => Operation::Read(self.remote()?),
            opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
                let (remote, operands) = (self.remote()?, self.take::<AtomicOperands>("AtomicOperands")?);
                let (swap, compare) = (operands.swap_or_add.get(), operands.compare.get());
                let adding = opcode == opcode::FETCH_ADD;
                Operation::Atomic(
                    remote,
                    if adding { Atomic::FetchAdd(swap) } else { Atomic::CompareSwap { compare, swap } },
                )
            }
            _ => {
                return Err(Malformed::new(
                    "Control.opcode",
                    format!("is {opcode:#x}, which the NIC does not have"),
                ));
            }
        })
    }

    /// Adds the WQE's remaining segments, which are data, to `pieces`.
    #[inline(always)]
    pub fn data(mut self, pieces: &mut Few<DataSegment>) -> Result<(), Malformed> {
        while let Ok((word, after)) = U32::read_from_prefix(&self.bytes[self.at..]) {
            if word.get() & INLINE_DATA == 0 {
                pieces.push(DataSegment::Pointer(sge(self.take("DataPointer")?)));
                continue;
            }
            let (start, length) = (self.at + size_of::<U32>(), (word.get() & !INLINE_DATA) as usize);
            if length > after.len() {
                let problem = format!("is {length}, which is beyond the WQE's size");
                return Err(Malformed::new("inline length", problem));
            }
            pieces.push(DataSegment::Inline(start..start + length));
            self.at = (start + length).next_multiple_of(SEGMENT_BYTES);
        }
        Ok(())
    }
}

/// A length of 0 stands for 2 GiB, which is why providers leave empty SGEs out.
pub fn sge(pointer: DataPointer) -> Sge {
    let length = if pointer.length.get() == 0 { 1 << 31 } else { pointer.length.get().into() };
    Sge { address: pointer.address.get(), length, key: pointer.lkey.get() }
}

/// With `signed`, the WQEs of a QP's own queue start with a segment that is no pointer.
pub fn next_receive(source: ReceiveQueue, signed: bool, memory: &dyn DmaRead) -> Result<Option<Receive>> {
    let (queue, linked) = match source {
        ReceiveQueue::Own(qp) => (&qp.receive, false),
        ReceiveQueue::Shared(srq) => (&srq.queue, true),
    };
    let Cursor { consumer, link } = queue.cursor;
    let index = if linked { link } else { consumer };
    let (mut counter, mut bytes) = (U32::ZERO, WqeBytes::from_elem(0, queue.ring.stride as usize));
    let record = queue.record + 4 * RECORD_RECEIVE as u64;
    memory.read_in_order(&mut [(record, counter.as_mut_bytes()), (queue.ring.entry(index), &mut bytes)])?;
    let posted = u32::from((counter.get() as u16).wrapping_sub(consumer as u16));
    if posted == 0 {
        return Ok(None);
    }
    let link = SrqLink::read_from_prefix(&bytes)
        .ok()
        .filter(|_| linked)
        .map_or(0, |(first, _)| first.next.get().into());
    let pointers =
        bytes.chunks(SEGMENT_BYTES).skip((linked || signed).into()).flat_map(DataPointer::read_from_bytes);
    let scatter = if posted > queue.ring.entries {
        Err(Malformed::new("receive record", format!("is {:#x}: more than a ring ahead", counter.get())))
    } else if link >= queue.ring.entries {
        Err(Malformed::new("SrqLink.next", format!("is {link}, in a ring of {}", queue.ring.entries)))
    } else {
        Ok(pointers.take_while(|pointer| pointer.lkey.get() != TERMINATOR_LKEY).map(sge).collect())
    };
    let next = Cursor { consumer: consumer.wrapping_add(1), link };
    Ok(Some(Receive { index, next, remaining: posted - 1, bytes, scatter }))
}
