//! Safe views of what C shares with us: the structures of `verbs.h`, libibverbs and the C library.

mod completion;
mod library;
pub(crate) mod output;
mod per_thread;
mod public;
pub mod settings;
mod work_request;

pub(crate) use completion::{WcTemplate, as_invalidated_key};
use ferroce_verbs_abi::ibv_global_route;
pub use library::{Library, ResolveNeighbour};
pub(crate) use per_thread::PerThread;
pub use public::Public;
pub use work_request::{AddressHandle, Destination, RecvWr, SendWr, Sge, Transport, sge_list};
pub(crate) use work_request::{Bind, Load};

/// The destination GID of a GRH.
pub(crate) fn dgid(route: &ibv_global_route) -> [u8; 16] {
    // SAFETY: both members of the union are 16 plain bytes.
    unsafe { route.dgid.raw }
}

/// The process's `RLIMIT_MEMLOCK`.
pub(crate) fn locked_memory_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the structure is ours.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur
}
