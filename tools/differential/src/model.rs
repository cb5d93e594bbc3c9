//! What the generator may ask of each NIC.

use ferroce_verbs::abi::*;

/// NICs that share their formats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Mlx5,
    Mlx4,
    Hns,
}

/// One emulated NIC.
#[derive(Debug)]
pub struct Model {
    /// As `--emulate` takes it.
    pub name: &'static str,
    pub(crate) family: Family,
    /// In the proportions in which they are drawn.
    pub(crate) transports: &'static [ibv_qp_type],
    pub(crate) max_inline: u32,
    pub(crate) max_sge: u32,
    pub(crate) windows: bool,
    pub(crate) resize: bool,
}

/// The models that are compared.
pub const MODELS: &[Model] = &[
    Model {
        name: "cx5",
        family: Family::Mlx5,
        transports: ALL,
        max_inline: 828,
        max_sge: 30,
        windows: true,
        resize: true,
    },
    Model {
        name: "cx3",
        family: Family::Mlx4,
        transports: ALL,
        max_inline: 800,
        max_sge: 30,
        windows: true,
        resize: true,
    },
];

const ALL: &[ibv_qp_type] = &[IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND];

impl Model {
    /// Finds a model by name.
    pub fn named(name: &str) -> Result<&'static Self, String> {
        let known = || MODELS.iter().map(|model| model.name).collect::<Vec<_>>().join(", ");
        let found = MODELS.iter().find(|model| model.name.eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| format!("there is no model {name:?}: choose from {}", known()))
    }
}
