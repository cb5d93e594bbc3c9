//! The bodies of the fuzz targets. `tests/fuzz` gives them libFuzzer's input, and `tests/noise.rs` seeded bytes.
//!
//! An input is a header of four bytes, which picks the card, and then steps of four bytes. Each body panics if what
//! it checks does not hold, and returns how many things went well and how many were refused.

mod answers;
mod commands;
mod cqes;
mod session;
mod wqes;

use std::cell::{OnceCell, RefCell};

use crate::{Apis, Card, Link, Rig, SPY, Turn, hold};

type Step = [u8; 4];

/// How many of an input's operations succeeded, and how many were refused.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Tally {
    pub accepted: u64,
    pub refused: u64,
}

impl Tally {
    fn count(&mut self, accepted: bool) {
        *(if accepted { &mut self.accepted } else { &mut self.refused }) += 1;
    }
}

/// A part of ferroce that takes input from outside it.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The provider's CQE decoders.
    Cqes,
    /// The provider's handling of the kernel's answers.
    Answers,
    /// The emulator's command decoder.
    Commands,
    /// The emulator's WQE decoders.
    Wqes,
}

/// Keeps the devices open from one input to the next.
pub struct Fuzzer {
    rigs: [(Rig, OnceCell<commands::Script>); Card::ALL.len()],
    turn: Turn,
}

impl Default for Fuzzer {
    fn default() -> Self {
        let turn = Turn::take();
        let rigs = Card::ALL.map(|card| (Rig::within(&turn, card, Link::Roce, card.model), OnceCell::new()));
        Self { rigs, turn }
    }
}

impl Fuzzer {
    /// Runs one input.
    pub fn run(&mut self, target: Target, input: &[u8]) -> Tally {
        let Some((&[card, apis, options @ ..], steps)) = input.as_chunks::<4>().0.split_first() else {
            return Tally::default();
        };
        let (rig, script) = &mut self.rigs[usize::from(card) % Card::ALL.len()];
        self.turn.set_up(rig.card);
        rig.apis = Apis { builder: apis & 1 != 0, sessions: apis & 2 != 0 };
        let tally = match target {
            Target::Cqes => cqes::run(rig, options[0], steps),
            Target::Answers => answers::run(rig, steps),
            Target::Commands => script.get_or_init(|| commands::Script::record(rig)).run(options[0], steps),
            Target::Wqes => wqes::run(rig, options, steps),
        };
        hold(&SPY.faults).clear();
        tally
    }
}

/// Runs one input, on a fuzzer that lasts as long as the process does.
pub fn run(target: Target, input: &[u8]) {
    thread_local!(static FUZZER: RefCell<&'static mut Fuzzer> = RefCell::new(Box::leak(Box::default())));
    FUZZER.with_borrow_mut(|fuzzer| fuzzer.run(target, input));
}
