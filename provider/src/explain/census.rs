//! The objects of a context that explanations need to look through.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferroce_verbs_abi::*;

use super::text::{count, list};
use super::{Error, is_open};
use crate::decline;
use crate::device::Device;
use crate::uverbs::{CreateQp, CreatedQp, Kind};

/// How many deregistered regions are remembered.
const FORMER_REGIONS: usize = 16;

/// A memory region. Objects are named by their kernel handles here.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Region {
    /// The address that requests use for its first byte.
    pub start: u64,
    pub length: u64,
    pub lkey: u32,
    pub rkey: u32,
    pub access: u32,
    /// None for a null or imported region, of which only the keys are known.
    pub pd: Option<u32>,
}

/// What is known of an object.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Object {
    Region(Region),
    /// `queues` has the CQ and the depth of the send queue, and then of the receive queue.
    Qp {
        number: u32,
        pd: Option<u32>,
        srq: Option<u32>,
        queues: [Option<(u32, u32)>; 2],
    },
    Srq {
        handle: u32,
        pd: u32,
        cq: Option<u32>,
    },
    /// A free place, and the next one.
    Vacant(Option<u32>),
}

/// The list.
#[derive(Default)]
pub struct Census(Mutex<Objects>);

#[derive(Default)]
pub(super) struct Objects {
    pub all: Vec<Object>,
    vacant: Option<u32>,
    /// A ring, in which the older ones follow the newest.
    former: [Option<Region>; FORMER_REGIONS],
    newest_former: usize,
    /// There was no memory to list some object, so an absence proves nothing.
    pub incomplete: bool,
    /// An rkey that no region has may be a memory window's.
    pub has_windows: bool,
}

/// An object's place in the list, which it leaves when this is dropped.
pub struct Listed(&'static Census, Option<u32>);

impl Census {
    pub(super) fn lock(&self) -> MutexGuard<'_, Objects> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that there are rkeys besides those of regions.
    pub fn add_window(&self) {
        self.lock().has_windows = true;
    }

    /// Lists an object.
    pub fn add(&'static self, object: Object) -> Listed {
        let objects = &mut *self.lock();
        let place = objects.vacant.or_else(|| {
            if objects.all.len() == objects.all.capacity() {
                // Doubling would leave up to a whole entry unused for each QP.
                objects.all.try_reserve_exact(objects.all.len() / 4 + 8).ok()?;
            }
            objects.all.push(Object::Vacant(None));
            Some(objects.all.len() as u32 - 1)
        });
        match place.map(|place| std::mem::replace(&mut objects.all[place as usize], object)) {
            Some(Object::Vacant(next)) => objects.vacant = next,
            _ => objects.incomplete = true,
        }
        Listed(self, place)
    }
}

impl Objects {
    /// The regions that were last deregistered, the newest first.
    pub fn former_regions(&self) -> impl Iterator<Item = Region> {
        (0..FORMER_REGIONS).filter_map(|age| self.former[(self.newest_former + age) % FORMER_REGIONS])
    }

    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.all
            .iter()
            .filter_map(|object| if let Object::Region(region) = object { Some(*region) } else { None })
    }
}

impl Listed {
    /// Changes what is known of a region.
    pub fn update(&self, change: impl FnOnce(&mut Region)) {
        if let Some(place) = self.1
            && let Object::Region(region) = &mut self.0.lock().all[place as usize]
        {
            change(region);
        }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let (Some(place), objects) = (self.1, &mut *self.0.lock()) else { return };
        let vacant = Object::Vacant(objects.vacant.replace(place));
        if let Object::Region(region) = std::mem::replace(&mut objects.all[place as usize], vacant) {
            objects.newest_former = objects.newest_former.wrapping_sub(1) % FORMER_REGIONS;
            objects.former[objects.newest_former] = Some(region);
        }
    }
}

/// What the explanation of a QP's completion needs. Nothing on the data path touches it.
pub struct QpFacts {
    pub(super) handle: u32,
    pub(crate) kind: ibv_qp_type,
    /// As the program gave it. Linux may put the route's in its place.
    pub(super) hop_limit: AtomicU8,
    /// The program knows why the QP has stopped, so flushes are no news.
    pub(super) told: AtomicBool,
    /// How many send requests `FERROCE_LOG=debug` has shown.
    pub(super) traced: AtomicU32,
    listed: Listed,
}

impl QpFacts {
    /// For a QP that has just been made.
    pub fn new(device: &'static Device, command: &CreateQp, qp: &CreatedQp) -> Self {
        let CreateQp { pd, srq, kind, send_cq, receive_cq, .. } = *command;
        let queues = [send_cq.zip(Some(qp.sizes.max_send_wr)), receive_cq.zip(Some(qp.sizes.max_recv_wr))];
        let listed = device.census.add(Object::Qp { number: qp.number, pd, srq, queues });
        let (hop_limit, told, traced) = Default::default();
        Self { handle: qp.object.handle(), kind, hop_limit, told, traced, listed }
    }

    /// The protection domain that its receives, or else its sends, are checked against.
    pub(super) fn pd(&self, of_receives: bool) -> Option<u32> {
        let objects = self.listed.0.lock();
        let Object::Qp { pd, srq, .. } = objects.all[self.listed.1? as usize] else { return None };
        let of_srq = objects.all.iter().filter(|_| of_receives).find_map(|object| match *object {
            Object::Srq { handle, pd, .. } if Some(handle) == srq => Some(pd),
            _ => None,
        });
        of_srq.or(pd)
    }

    /// Notes a change that is about to be made. It may flush requests before the call returns.
    pub fn follow(&self, attributes: &ibv_qp_attr, mask: u32) {
        if mask & IBV_QP_AV != 0 {
            self.hop_limit.store(attributes.ah_attr.grh.hop_limit, Relaxed);
        }
        if mask & IBV_QP_STATE != 0 {
            self.told.store(attributes.qp_state == IBV_QPS_ERR, Relaxed);
            if attributes.qp_state == IBV_QPS_RESET {
                self.traced.store(0, Relaxed);
            }
        }
    }
}

/// Explains why a PD, a CQ or an SRQ could not be destroyed. Working programs get this wrong as they exit, so it
/// is held back.
#[cold]
pub fn in_use(device: &Device, kind: Kind, handle: u32, error: Error) -> Error {
    if error != Error(libc::EBUSY) || !is_open(error) {
        return error;
    }
    // A context numbers objects of all kinds in one series.
    let (it, objects) = (Some(handle), device.census.lock());
    let (mut regions, mut srqs) = (0u32, 0u32);
    for object in &objects.all {
        match *object {
            Object::Region(region) if region.pd == it => regions += 1,
            Object::Srq { pd, cq, .. } if pd == handle || cq == it => srqs += 1,
            _ => {}
        }
    }
    let qps = objects.all.iter().filter_map(|object| match *object {
        Object::Qp { number, pd, srq, queues } => {
            let uses_it = pd == it || srq == it || queues.iter().flatten().any(|(cq, _)| *cq == handle);
            uses_it.then_some(fmt::from_fn(move |out| write!(out, "QP {number:#x}")))
        }
        _ => None,
    });
    let (name, unlisted) = match kind.object {
        object if object == Kind::PD.object => {
            ("a protection domain", "an address handle or a memory window")
        }
        object if object == Kind::CQ.object => {
            ("a CQ", "an object of another process that shares the context")
        }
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
    )
}
