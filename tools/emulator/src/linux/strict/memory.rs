//! Checks of the memory that a transfer uses.

use super::{StrictCard, asan};
use crate::device::Span;
use crate::fabric::ProcessId;
use crate::fabric::strict::BadMemory;

/// How much is read at a time. It stays in the CPU's cache.
const CHUNK_BYTES: usize = 32 << 10;

impl StrictCard<'_> {
    /// Of these bytes of this process, if there are any and all can be read.
    pub(super) fn checksum(&mut self, spans: &[Span]) -> Option<u32> {
        spans.first()?;
        let (memory, mut sum) = (self.host.checked_memory(self.host.me).ok()?, crc32fast::Hasher::new());
        self.strict.scratch.resize(CHUNK_BYTES, 0);
        for span in spans.iter().filter(|span| span.address != Span::NOWHERE) {
            for offset in (0..span.length).step_by(CHUNK_BYTES) {
                let chunk = &mut self.strict.scratch[..CHUNK_BYTES.min(span.length - offset)];
                memory.read(span.address + offset as u64, chunk).ok()?;
                sum.update(chunk);
            }
        }
        Some(sum.finalize())
    }

    /// What is wrong with memory that the card is about to use under `key`. Pages that were replaced after the time
    /// `since` may go unnoticed.
    pub(super) fn check_memory(
        &mut self,
        owner: ProcessId,
        key: u32,
        span: Span,
        writing: bool,
        since: u64,
    ) -> Option<BadMemory> {
        if span.address == Span::NOWHERE || span.length == 0 {
            return None;
        }
        let shared = &mut self.fabric.processes[owner.slot()].strict;
        if writing {
            shared.dma_writes.add(span.range());
        }
        let shadow = shared.shadow;
        if self.is_replaced(owner, key, span, since) {
            return Some(BadMemory::Replaced);
        }
        asan::check(&self.host.checked_memory(owner).ok()?, shadow, span)
    }
}
