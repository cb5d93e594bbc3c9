//! What the tests share: a harness that runs programs under the release build of `ferroce run`, and the [`fixture`]
//! with which a test or a program uses verbs.
//!
//! ```no_run
//! use ferroce_tests::{Provider, RdmaCore, Setup};
//!
//! let setup = Setup::emulated("cx5").provider(Provider::Stock).rdma_core(RdmaCore::oracle());
//! setup.run("ibv_devinfo -v").assert_served().assert_prints("mlx5_0");
//! setup.pair("ibv_rc_pingpong -g 3 -c").assert_served();
//! ```

mod artefacts;
mod confinement;
mod cores;
pub mod fixture;
mod pair;
mod private_tmp;
mod process;
mod pyverbs;
mod rdma_core;
mod scenario;
mod scratch;
mod setup;
mod verbs_table;

pub use artefacts::{artefact, cache, reachable, target_directory, workspace};
pub use confinement::{CROSS_PROCESS_CALLS, Filter};
pub use cores::reserve_two_cores;
pub use pair::{Pair, free_port};
pub use process::{Outcome, Running};
pub use pyverbs::{Report, pyverbs_suite};
pub use rdma_core::RdmaCore;
pub use scenario::network_of;
pub use scratch::{compile, scratch};
pub use setup::{NOBODY, Provider, Setup};
