//! The player: makes seeded verbs calls on one provider, and writes down all that comes of them.
//!
//! Its choices depend only on the seed and on what it has written down, so two players stay in step
//! for as long as their transcripts agree.

mod control;
mod episode;
mod features;
mod mistakes;
mod polling;
mod posting;
mod probe;
mod rare;
mod receiving;
mod steps;
mod wrap;

use crate::device::Device;
use crate::differences;
use crate::model::Model;
use crate::transcript::{self, note};
use anyhow::{Result, ensure};
use episode::Episode;
use fastrand::Rng;
use ferroce_verbs::{Buffer, Context};
use std::io;

/// Both players have their data here, so that addresses in WQEs are compared like any other byte.
const MEMORY_ADDRESS: usize = 0x20_0000_0000;
const MEMORY_BYTES: usize = 32 << 10;

/// What all episodes share.
pub struct Player {
    model: Model,
    device: &'static Device,
    memory: Buffer,
    /// The probes on which the providers agree, each with its API.
    agreed: Vec<(&'static probe::Probe, bool)>,
}

/// Writes down a call's outcome, and passes it on.
fn outcome<T>(call: &str, result: io::Result<T>) -> Option<T> {
    match &result {
        Ok(_) => note!("{call}: done"),
        Err(error) => note!("{call}: {error}"),
    }
    // So that a later call that fails without setting it shows as such.
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = 0 };
    result.ok()
}

impl Player {
    pub fn new(model: Model, device: &'static Device) -> Result<Self> {
        let agreed =
            probe::all().filter(|(probe, builder)| !differences::is_listed(&model, &probe.label(*builder)));
        let memory = Buffer::at_address(MEMORY_ADDRESS, MEMORY_BYTES)?;
        Ok(Self { model, device, memory, agreed: agreed.collect() })
    }

    /// Makes each probe, or only the one named, once through each API, on queues of its own.
    pub fn probe(&self, name: Option<&str>) -> Result<()> {
        let chosen: Vec<_> =
            probe::all().filter(|(probe, _)| name.is_none_or(|name| probe.name == name)).collect();
        ensure!(!chosen.is_empty(), "there is no probe {:?}", name.unwrap_or_default());
        for (probe, builder) in chosen {
            for &transport in probe.transports.iter().filter(|kind| self.model.transports.contains(kind)) {
                self.device.section(&format!("probe {} on QP type {transport}", probe.label(builder)))?;
                let mut episode = Episode::plain(self, &Context::open_first()?, transport)?;
                (probe.make)(&mut episode, builder)?;
                episode.recover()?;
                episode.send_some();
                episode.drain();
            }
        }
        Ok(())
    }

    /// Plays one random episode.
    pub fn episode(&self, seed: u64) -> Result<()> {
        self.device.section(&format!("episode {seed}"))?;
        let context = Context::open_first()?;
        if let Some(mut episode) = Episode::random(self, &context, Rng::with_seed(seed))? {
            for _ in 0..episode.random.usize(20..120) {
                episode.step(&self.agreed)?;
            }
            episode.drain();
        }
        Ok(())
    }

    /// Plays random episodes until this many requests have been accepted.
    pub fn play(&self, seed: u64, requests: u64) -> Result<()> {
        let mut seeds = Rng::with_seed(seed);
        // The providers may have taken different numbers of the probes' requests.
        let end = transcript::covered("requests") + requests;
        while transcript::covered("requests") < end {
            self.episode(seeds.u64(..))?;
        }
        Ok(())
    }
}
