//! The libibverbs that has opened a context.

use std::ffi::c_int;

use ferroce_verbs_abi::{ibv_ah_attr, ibv_context};

use super::Public;
use crate::hw::ForkGuard;
use crate::{Error, Result};

/// `ibv_resolve_eth_l2_from_gid`.
pub type ResolveNeighbour =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_ah_attr, *mut [u8; 6], *mut u16) -> c_int;

/// An `ibv_context`, and the public functions of its libibverbs that the driver calls.
pub struct Library {
    pub(crate) context: &'static Public<ibv_context>,
    pub(crate) fork_guard: ForkGuard,
    resolve_neighbour: ResolveNeighbour,
}

impl Library {
    /// # Safety
    /// `resolve_neighbour` must be `ibv_resolve_eth_l2_from_gid` of the libibverbs that allocated `context`. Before any
    /// object is made, the word behind `context` must point at its [`Context`](crate::verbs::Context).
    pub unsafe fn new(
        context: &'static Public<ibv_context>,
        fork_guard: ForkGuard,
        resolve_neighbour: ResolveNeighbour,
    ) -> Self {
        Self { context, fork_guard, resolve_neighbour }
    }

    /// The MAC address and the VLAN of a RoCE peer, for drivers whose kernel part does not tell them.
    pub(crate) fn resolve_neighbour(&self, mut address: ibv_ah_attr) -> Result<([u8; 6], Option<u16>)> {
        let (mut mac, mut vlan) = ([0; 6], u16::MAX);
        // SAFETY: the context is open, and the other pointers are to locals.
        match unsafe { (self.resolve_neighbour)(self.context.get(), &mut address, &mut mac, &mut vlan) } {
            0 => Ok((mac, (vlan <= 0xfff).then_some(vlan))),
            code if code < -1 => Err(Error(-code)),
            _ => Err(Error::last()),
        }
    }
}
