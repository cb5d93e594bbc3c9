//! An SRQ whose completions are polled out of order.

use std::io::Result;

use ferroce_tests::fixture::*;
use ferroce_verbs::*;

use crate::emulator;

/// The buffer of the receive with `wr_id` n is at n times this, and holds a message of that size.
const MESSAGE_BYTES: usize = 8;

/// Two connections that receive through one SRQ, each onto a CQ of its own.
struct Shared {
    connections: [Connection; 2],
    posted: u64,
}

impl Shared {
    /// Its memory has room for `receives` in all.
    fn new(apis: Apis, depth: u32, receives: usize) -> Result<Self> {
        let (srq, memory_bytes) = (Some(depth), receives * MESSAGE_BYTES);
        let options =
            Options { apis, srq, cq_entries: depth, two_cqs: true, memory_bytes, ..Default::default() };
        let first = Fixture::open(options)?;
        let second = Fixture { receive_cq: create_cq(&first.context, depth)?, ..first.clone() };
        Ok(Self { connections: [first.connect()?, second.connect()?], posted: 0 })
    }

    /// Posts receives with new buffers, and gives their `wr_id`s.
    fn post(&mut self, count: usize) -> Result<Vec<u64>> {
        let (connection, ids) = (&self.connections[0], self.posted..self.posted + count as u64);
        for id in ids.clone() {
            let buffer = connection.memory.sge(id as usize * MESSAGE_BYTES, MESSAGE_BYTES);
            connection.receive(&connection.responder, id, &[buffer])?;
        }
        self.posted = ids.end;
        Ok(ids.collect())
    }

    /// Sends a message that holds `number`, and leaves its receive's completion waiting.
    fn send(&self, side: usize, number: u64) -> Result<()> {
        let connection = &self.connections[side];
        connection.source.write(0, &number.to_ne_bytes());
        connection.perform(Op::Send, &[connection.source.sge(0, MESSAGE_BYTES)])
    }

    /// Polls the receives of one side. Messages are numbered in the order of sending, which is that of the receives.
    #[track_caller]
    fn assert_received(&self, side: usize, numbers: &[u64]) {
        let connection = &self.connections[side];
        assert!(connection.take_ids(&connection.receive_cq, numbers.len()) == numbers, "other wr_ids");
        for number in numbers {
            let bytes = connection.memory.read(*number as usize * MESSAGE_BYTES, MESSAGE_BYTES);
            assert_eq!(bytes, number.to_ne_bytes());
        }
    }

    /// The slots of the ring that hold these receives, found by their buffers' addresses.
    fn slots(&self, ids: &[u64]) -> Vec<usize> {
        let connection = &self.connections[0];
        let ring = emulator::layout(&connection.responder).receive;
        // SAFETY: the SRQ keeps its ring, and nothing writes to it now.
        let words = unsafe { std::slice::from_raw_parts(ring.address as *const u64, ring.range().len() / 8) };
        let slot = |id: &u64| {
            let address = connection.memory.at(*id as usize * MESSAGE_BYTES, 0) as u64;
            let word = words.iter().position(|&word| word == address || word == address.swap_bytes());
            word.expect("a WQE with the buffer's address") * 8 / ring.entry_bytes as usize
        };
        ids.iter().map(slot).collect()
    }
}

/// After any disorder, posts take the free slots in ascending runs.
pub fn slot_order(apis: Apis) -> Result<()> {
    const DEPTH: usize = 255;
    const ROUNDS: usize = 4;
    let (mut shared, mut random) = (Shared::new(apis, DEPTH as u32, 1 << 14)?, fastrand::Rng::with_seed(1));
    let (mut waiting, mut sent) = ([Vec::new(), Vec::new()], 0);
    shared.post(DEPTH)?;
    for round in 0..ROUNDS {
        // Each side polls at its own times, and posts as many again. Then both take all that is posted.
        for _ in 0..2 * DEPTH {
            let side = random.usize(..2);
            shared.send(side, sent)?;
            waiting[side].push(sent);
            sent += 1;
            if waiting[side].len() >= random.usize(2..[8, 60][side]) {
                shared.assert_received(side, &waiting[side]);
                shared.post(std::mem::take(&mut waiting[side]).len())?;
            }
        }
        for number in std::mem::replace(&mut sent, shared.posted)..shared.posted {
            let side = random.usize(..2);
            shared.send(side, number)?;
            waiting[side].push(number);
        }
        [1, 0].into_iter().for_each(|side| shared.assert_received(side, &std::mem::take(&mut waiting[side])));
        let ids = shared.post(DEPTH)?;
        let slots = shared.slots(&ids);
        let neighbours = slots.windows(2).filter(|pair| pair[1] == pair[0] + 1).count();
        // Only the ring's end may break the run, and on ConnectX the first slot, which was chosen earlier.
        assert!(neighbours >= DEPTH - 4, "round {round}: {neighbours} neighbours in {slots:?}");
    }
    Ok(())
}

/// While 8,000 completions wait on one CQ, the other goes round the free slots. Each receive keeps its own buffer.
pub fn lagging_cq(apis: Apis) -> Result<()> {
    const WAITING: u64 = 8000;
    const SERVED: u64 = 1000;
    let mut shared = Shared::new(apis, 8191, 10_000)?;
    shared.post(8191)?;
    (0..WAITING).try_for_each(|number| shared.send(0, number))?;
    for number in WAITING..WAITING + SERVED {
        shared.send(1, number)?;
        shared.assert_received(1, &[number]);
        shared.post(1)?;
    }
    shared.assert_received(0, &Vec::from_iter(0..WAITING));
    Ok(())
}
