//! What the generator may ask of each NIC.

use ferroce_emulator::fabric::Linux;
use ferroce_verbs::abi::*;

/// NICs that share their formats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Mlx5,
    Mlx4,
    Hns,
}

/// One emulated NIC.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// The name that `ferroce run --emulate` takes.
    pub name: &'static str,
    pub(crate) family: Family,
    pub(crate) linux: Linux,
    /// The QP types to draw from. One that is listed twice is drawn twice as often.
    pub(crate) transports: &'static [ibv_qp_type],
    pub(crate) max_inline: u32,
    pub(crate) max_sge: u32,
    pub(crate) srq: bool,
    pub(crate) windows: bool,
    pub(crate) resize: bool,
}

const CX5: Model = Model {
    name: "cx5",
    family: Family::Mlx5,
    linux: Linux::V6_12,
    transports: &[IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND],
    max_inline: 828,
    max_sge: 30,
    srq: true,
    windows: true,
    resize: true,
};

const HIP08: Model = Model {
    name: "hip08",
    family: Family::Hns,
    transports: &[IBV_QPT_RC],
    max_inline: 32,
    max_sge: 63,
    windows: false,
    resize: false,
    ..CX5
};

/// The models that are compared.
pub const MODELS: &[Model] = &[
    CX5,
    Model { name: "cx3", family: Family::Mlx4, max_inline: 800, ..CX5 },
    HIP08,
    Model {
        name: "hip09",
        transports: &[IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_XRC_SEND],
        max_inline: 1024,
        max_sge: 64,
        ..HIP08
    },
];

impl Model {
    /// Finds a model by name.
    pub fn named(name: &str) -> Result<Self, String> {
        let known = || MODELS.iter().map(|model| model.name).collect::<Vec<_>>().join(", ");
        let found = MODELS.iter().find(|model| model.name.eq_ignore_ascii_case(name.trim()));
        found.copied().ok_or_else(|| format!("there is no model {name:?}: choose from {}", known()))
    }

    /// Caps granted sizes below the largest WQE, where the providers differ: see the probe `largest-wqe`.
    pub fn comparable(&self, cap: ibv_qp_cap) -> ibv_qp_cap {
        match self.family {
            Family::Mlx4 => ibv_qp_cap {
                max_send_sge: cap.max_send_sge.min(self.max_sge),
                max_inline_data: cap.max_inline_data.min(self.max_inline),
                ..cap
            },
            _ => cap,
        }
    }

    /// The model without the features that this kernel lacks.
    pub fn under(self, linux: Linux) -> Self {
        match (self.family, linux) {
            // That driver has only RC. Stock sizes an SRQ, and the room for long inline data, as only later ones do.
            (Family::Hns, Linux::V5_10) => Self { name: self.name, linux, srq: false, ..HIP08 },
            _ => Self { linux, ..self },
        }
    }
}
