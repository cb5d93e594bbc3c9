//! Verbs that ferroce does not have. libibverbs' defaults would give EOPNOTSUPP too, but no reason.

use std::ffi::c_void;

use ferroce_provider::decline;
use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::QpBase;

use super::{install, pointer};
use crate::context::Open;
use crate::slots::Operations;

macro_rules! unsupported {
    ($($name:ident($object:ident: $type:ident) on $device:expr, $feature:literal;)*) => {
        $(extern "C" fn $name<N: Nic>($object: &$type<N>) -> *const c_void {
            pointer(stringify!($name), Err(decline!($device, libc::EOPNOTSUPP, "ibv_{}: ferroce has no {}.", stringify!($name), $feature)))
        })*

        pub fn add<N: Nic>(operations: &mut Operations) {
            install!(operations: $($name)*);
        }
    };
}

unsupported! {
    create_flow(qp: QpBase) on qp.context.device, "flow steering";
    create_flow_action_esp(context: Open) on context.device, "flow steering";
    create_wq(context: Open) on context.device, "work queues, which serve raw Ethernet";
    create_rwq_ind_table(context: Open) on context.device, "receive-side scaling, which serves raw Ethernet";
    create_counters(context: Open) on context.device, "flow counters";
    create_comp_cntr(context: Open) on context.device, "completion counters";
}
