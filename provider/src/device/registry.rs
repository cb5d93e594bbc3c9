//! The objects of a context that explanations need to look through.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// How many deregistered regions are remembered.
const FORMER_REGIONS: usize = 16;

/// A memory region. Objects are named by their kernel handles here.
#[derive(Clone, Copy)]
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
pub enum Object {
    Region(Region),
    /// `queues` has the CQ and the depth of the send queue, and then of the receive queue.
    Qp {
        handle: u32,
        number: u32,
        pd: Option<u32>,
        srq: Option<u32>,
        queues: [Option<(u32, u32)>; 2],
    },
    Srq {
        pd: u32,
        cq: Option<u32>,
    },
    /// A free place, and the next one.
    Vacant(Option<u32>),
}

/// A context's regions, QPs and SRQs.
#[derive(Default)]
pub struct ObjectRegistry(Mutex<Objects>);

#[derive(Default)]
pub struct Objects {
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

/// An object's place in the registry, which it leaves when this is dropped.
pub struct Registration(&'static ObjectRegistry, Option<u32>);

impl ObjectRegistry {
    pub fn lock(&self) -> MutexGuard<'_, Objects> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that there are rkeys besides those of regions.
    pub fn add_window(&self) {
        self.lock().has_windows = true;
    }

    /// Lists an object.
    pub fn add(&'static self, object: Object) -> Registration {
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
        Registration(self, place)
    }
}

impl Objects {
    /// The regions that were last deregistered, the newest first.
    pub fn former_regions(&self) -> impl Iterator<Item = Region> {
        (0..FORMER_REGIONS).filter_map(|age| self.former[(self.newest_former + age) % FORMER_REGIONS])
    }

    /// Whether the kernel's `handle` still names this QP.
    pub fn has_qp(&self, handle: u32, number: u32) -> bool {
        self.all.iter().any(
            |object| matches!(*object, Object::Qp { handle: h, number: n, .. } if (h, n) == (handle, number)),
        )
    }

    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.all
            .iter()
            .filter_map(|object| if let Object::Region(region) = object { Some(*region) } else { None })
    }
}

impl Registration {
    /// Changes what is known of a region.
    pub fn update(&self, change: impl FnOnce(&mut Region)) {
        if let Some(place) = self.1
            && let Object::Region(region) = &mut self.0.lock().all[place as usize]
        {
            change(region);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (Some(place), objects) = (self.1, &mut *self.0.lock()) else { return };
        let vacant = Object::Vacant(objects.vacant.replace(place));
        if let Object::Region(region) = std::mem::replace(&mut objects.all[place as usize], vacant) {
            objects.newest_former = objects.newest_former.wrapping_sub(1) % FORMER_REGIONS;
            objects.former[objects.newest_former] = Some(region);
        }
    }
}
