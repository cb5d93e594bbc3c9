//! The whole table of operations.

use ferroce_provider::nic::Nic;

use super::{cq, domain, install, memory, qp, query, srq, traced, unsupported};
use crate::context::free_context;
use crate::slots::Operations;

/// All operations of a back end.
pub fn of<N: Nic>() -> Operations {
    let mut operations = Operations::new();
    install!(operations: free_context);
    let parts = [
        cq::add::<N>,
        domain::add::<N>,
        memory::add::<N>,
        qp::add::<N>,
        query::add::<N>,
        srq::add::<N>,
        unsupported::add::<N>,
        // Last, because it replaces some of the others.
        traced::add::<N>,
    ];
    parts.iter().for_each(|add| add(&mut operations));
    operations
}
