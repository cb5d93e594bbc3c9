//! A probe is one unusual call, valid or not. Each is made once on queues of its own, and those on which the
//! providers agree also occur at random.

use super::episode::Episode;
use anyhow::Result;
use ferroce_verbs::abi::*;

pub const ANY: &[ibv_qp_type] = &[IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD];
pub const RC: &[ibv_qp_type] = &[IBV_QPT_RC];
pub const UD: &[ibv_qp_type] = &[IBV_QPT_UD];
pub const BOTH: &[bool] = &[false, true];
pub const ONE: &[bool] = &[false];

pub struct Probe {
    pub name: &'static str,
    pub transports: &'static [ibv_qp_type],
    /// The values of `builder` with which it can be made.
    pub apis: &'static [bool],
    pub make: fn(&mut Episode, builder: bool) -> Result<()>,
}

impl Probe {
    /// Its name in transcripts and in the list of differences.
    pub fn label(&self, builder: bool) -> String {
        format!("{}{}", self.name, if builder { "/wr" } else { "" })
    }
}

/// Declares a file's `PROBES`.
macro_rules! probes {
    ($($name:literal, $transports:expr, $apis:expr, $make:expr;)*) => {
        pub const PROBES: &[Probe] = &[$(Probe { name: $name, transports: $transports, apis: $apis, make: $make }),*];
    };
}
pub(super) use probes;

/// Every probe, with each of its APIs.
pub fn all() -> impl Iterator<Item = (&'static Probe, bool)> {
    use super::{features, mistakes, rare, receiving};
    let probes = [mistakes::PROBES, rare::PROBES, features::PROBES, receiving::PROBES].into_iter().flatten();
    probes.flat_map(|probe| probe.apis.iter().map(move |&builder| (probe, builder)))
}
