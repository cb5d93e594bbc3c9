//! What the coordinator and its workers say to each other, one JSON value a line.

use crate::case::Case;
use serde::{Deserialize, Serialize};

/// Whose code a worker times.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Role {
    Stock,
    /// The stock provider without thread safety.
    StockBest,
    Ferroce,
    /// Another build of ferroce.
    Baseline,
    Floor,
    /// The floor with a lock, and the checks that every provider needs.
    SafeFloor,
}

impl Role {
    pub const COUNT: usize = Self::SafeFloor as usize + 1;

    pub fn is_ferroce(self) -> bool {
        matches!(self, Self::Ferroce | Self::Baseline)
    }

    pub fn is_floor(self) -> bool {
        matches!(self, Self::Floor | Self::SafeFloor)
    }
}

/// A control-path operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    OpenDevice,
    QpLife,
    RegisterMr,
    CreateAh,
}

/// An object whose memory is measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Object {
    /// With this many requests each way, and SGEs in each.
    Qp(u32, u32),
    /// With this many entries.
    Cq(u32),
}

impl std::fmt::Display for Object {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Self::Qp(requests, 1) => write!(out, "QP, {requests} requests of 1 SGE"),
            Self::Qp(requests, sges) => write!(out, "QP, {requests} requests of {sges} SGEs"),
            Self::Cq(entries) => write!(out, "CQ, {entries} entries"),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Sets a case up, for the rounds that follow.
    Prepare(Case),
    PrepareControl(Control),
    /// Times this many batches of what was prepared.
    Round(usize),
    /// Runs one batch between two markers, for a tracer.
    Count,
    Finish,
    /// Creates this many objects and keeps them for a moment.
    Populate(Object, usize),
}

/// What a worker runs on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub process: i32,
    pub device: String,
    pub rdma_core: String,
    pub max_inline: usize,
    /// Loading libibverbs and its providers and listing the devices.
    pub load_us: f64,
}

/// The cost of one object among many.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub ns: f64,
    pub pinned_bytes: f64,
    pub other_bytes: f64,
}

/// One batch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// For each operation.
    pub ns: f64,
    /// Instructions per cycle beside the batch, which shows whether it had its core to itself.
    pub gauge: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Hello(Hello),
    Done,
    /// The provider or the NIC lacks something that the case needs.
    Lacks(String),
    Samples(Vec<Sample>),
    Footprint(Footprint),
}
