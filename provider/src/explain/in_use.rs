//! Who keeps an object from being destroyed.

use std::fmt;

use ferroce_kernel_abi::uverbs::{UVERBS_OBJECT_CQ, UVERBS_OBJECT_PD};

use crate::device::{Device, Object};
use crate::report::{count, list};
use crate::{Error, decline};

/// Explains why a PD, a CQ or an SRQ could not be destroyed. Working programs get this wrong as they exit, so it
/// is held back.
pub fn explain(device: &Device, kind: u32, handle: u32, error: Error) {
    if error != Error(libc::EBUSY) {
        return;
    }
    // A context numbers objects of all kinds in one series.
    let (it, objects) = (Some(handle), device.registry.lock());
    let (mut regions, mut srqs) = (0u32, 0u32);
    for object in &objects.all {
        match *object {
            Object::Region(region) if region.pd == it => regions += 1,
            Object::Srq { pd, cq, .. } if pd == handle || cq == it => srqs += 1,
            _ => {}
        }
    }
    let qps = objects.all.iter().filter_map(|object| match *object {
        Object::Qp { number, pd, srq, queues, .. } => {
            let uses_it = pd == it || srq == it || queues.iter().flatten().any(|(cq, _)| *cq == handle);
            uses_it.then_some(fmt::from_fn(move |out| write!(out, "QP {number:#x}")))
        }
        _ => None,
    });
    let (name, unlisted) = match kind {
        UVERBS_OBJECT_PD => ("a protection domain", "an address handle or a memory window"),
        UVERBS_OBJECT_CQ => ("a CQ", "an object of another process that shares the context"),
        _ => ("an SRQ", "a QP of another process that shares the context"),
    };
    let users = fmt::from_fn(|out| {
        let mut any = qps.clone().next().is_some();
        list(out, &mut qps.clone())?;
        for (number, noun) in
            [(srqs, "SRQ"), (regions, "memory region")].into_iter().filter(|user| user.0 != 0)
        {
            write!(
                out,
                "{}{}",
                if std::mem::replace(&mut any, true) { ", " } else { "" },
                count(number, noun)
            )?;
        }
        if any { Ok(()) } else { out.write_str(unlisted) }
    });
    decline!(
        device,
        error.0,
        "cannot destroy {name} that is still in use, by {users}. Destroy its users first."
    );
}
