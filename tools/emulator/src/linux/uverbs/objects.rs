//! The objects of one context, by handle (core/rdma_core.c), and what a handler has to work with.

use std::any::Any;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ferroce_kernel_abi::uverbs::*;

use super::Bundle;
use crate::device::Span;
use crate::device::model::Model;
use crate::fabric::{Device, Linux, Membership, ProcessId, Subject};
use crate::linux::descriptors;
use crate::linux::driver::Driver;
use crate::linux::events::EventFile;
use crate::linux::memory::{check_mapped, pages_of, populate};
use crate::{Errno, Machine, Result, require};

/// Something that must last as long as an object does.
type Resource = Arc<dyn Any + Send + Sync>;

/// Bytes that count against the locked-memory limit until this is dropped.
struct Pinned {
    bytes: u64,
    total: Arc<AtomicU64>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

/// What a handle stands for.
pub struct Object {
    /// `UVERBS_OBJECT_*`, or one of the driver's.
    pub kind: u32,
    /// Its number on the fabric, or whatever its driver chose.
    pub number: u32,
    /// The program's name for a queue, in events.
    pub(super) user_handle: u64,
    /// For what XRC shares between processes, our [`crate::fabric::Share`].
    pub(super) share: Option<u32>,
    /// A QP's groups, each with its number on the fabric.
    pub(super) groups: Vec<(Membership, u32)>,
    pub(super) parents: Vec<u32>,
    pub(super) users: u32,
    pub(super) resources: Vec<Resource>,
    creator: ProcessId,
}

/// The objects of one context.
#[derive(Default)]
pub struct Objects {
    slots: Vec<Option<Object>>,
    vacant: BinaryHeap<Reverse<u32>>,
    record_pages: HashMap<u64, Weak<Pinned>>,
    /// The descriptor that gets asynchronous events when a command names no other.
    pub(super) async_events: Option<Arc<EventFile>>,
}

impl Objects {
    /// `lookup_get_idr_uobject`, and the check of its type in `rdma_lookup_get_uobject`.
    pub fn get(&mut self, kind: u32, handle: u32) -> Result<&mut Object> {
        let object = self.slots.get_mut(handle as usize).and_then(Option::as_mut).ok_or(Errno::NOENT)?;
        require(object.kind == kind, Errno::INVAL).map(|()| object)
    }

    /// The handles of one kind.
    pub fn handles(&self, kind: u32) -> Vec<u32> {
        let of_kind = |slot: &Option<Object>| slot.as_ref().is_some_and(|object| object.kind == kind);
        (0..).zip(&self.slots).filter(|(_, slot)| of_kind(slot)).map(|(handle, _)| handle).collect()
    }

    pub(super) fn count_users(&mut self, parents: &[u32], change: i32) {
        for &parent in parents {
            if let Some(parent) = &mut self.slots[parent as usize] {
                parent.users = parent.users.wrapping_add_signed(change);
            }
        }
    }
}

/// One command in progress.
#[allow(missing_docs)]
pub(in crate::linux) struct Call<'a> {
    pub machine: &'a mut Machine,
    pub device: u8,
    pub arguments: &'a mut Bundle,
    pub objects: &'a mut Objects,
    /// What the object being created will keep.
    pub(super) resources: Vec<Resource>,
    parents: Vec<u32>,
    pub(super) touched_queue: Option<(Subject, u64)>,
}

impl<'a> Call<'a> {
    pub(super) fn new(
        machine: &'a mut Machine,
        device: u8,
        arguments: &'a mut Bundle,
        objects: &'a mut Objects,
    ) -> Self {
        Self {
            machine,
            device,
            arguments,
            objects,
            resources: Vec::new(),
            parents: Vec::new(),
            touched_queue: None,
        }
    }

    /// The context's device.
    pub fn nic(&self) -> &Device {
        self.machine.fabric.device(self.device)
    }

    /// The model of the context's device.
    pub fn model(&self) -> &'static dyn Model {
        self.nic().model()
    }

    /// The kernel to answer as.
    pub fn linux(&self) -> Linux {
        self.machine.fabric.settings.linux
    }

    /// The number of an object that this command acts on.
    pub fn number(&mut self, kind: u32, handle: u32) -> Result<u32> {
        let object = self.objects.get(kind, handle)?;
        // A forked child may build on its parent's PDs and CQs, but their memory is the parent's.
        require(object.creator == self.machine.me, Errno::ACCESS).map(|()| object.number)
    }

    /// The number of an object that the one being created will depend on.
    pub fn parent(&mut self, kind: u32, handle: u32) -> Result<u32> {
        let number = self.objects.get(kind, handle)?.number;
        self.parents.push(handle);
        Ok(number)
    }

    /// Has the object being created keep `resource`.
    pub fn keep(&mut self, resource: Resource) {
        self.resources.push(resource);
    }

    /// `ib_umem_get` in core/umem.c, for a ring of the object being created. It faults the pages in.
    pub fn pin(&mut self, address: u64, length: u64, writable: bool) -> Result<()> {
        self.pin_region(address, length, writable)?;
        pages_of(address, length).map(populate)
    }

    /// Checks and counts the pages of a memory region. They are not faulted in, since it may be huge and sparse.
    pub(super) fn pin_region(&mut self, address: u64, length: u64, writable: bool) -> Result<()> {
        let pinned = self.pin_pages(pages_of(address, length)?, writable)?;
        self.keep(pinned);
        Ok(())
    }

    /// Pins the page of a doorbell record, once for all the records that it holds.
    pub fn pin_record(&mut self, address: u64) -> Result<()> {
        let page = pages_of(address, 1)?;
        let known = self.objects.record_pages.get(&page.address).and_then(Weak::upgrade);
        let pinned = known.map_or_else(|| self.pin_pages(page, false).inspect(|_| populate(page)), Ok)?;
        self.objects.record_pages.insert(page.address, Arc::downgrade(&pinned));
        self.keep(pinned);
        Ok(())
    }

    fn pin_pages(&mut self, pages: Span, writable: bool) -> Result<Arc<Pinned>> {
        let (limit, total) = (self.machine.fabric.settings.memlock, &self.machine.host.local.pinned);
        let bytes = pages.length as u64;
        require(limit != 0, Errno::PERM)?;
        require(total.load(Relaxed).saturating_add(bytes) <= limit, Errno::NOMEM)?;
        check_mapped(pages, writable)?;
        total.fetch_add(bytes, Relaxed);
        Ok(Arc::new(Pinned { bytes, total: total.clone() }))
    }

    /// Gives the object being created the lowest free handle.
    pub fn insert(&mut self, kind: u32, number: u32) -> u32 {
        let objects = &mut *self.objects;
        let handle = objects.vacant.pop().map(|vacant| vacant.0).unwrap_or_else(|| {
            objects.slots.push(None);
            objects.slots.len() as u32 - 1
        });
        objects.count_users(&self.parents, 1);
        objects.slots[handle as usize] = Some(Object {
            kind,
            number,
            user_handle: 0,
            share: None,
            groups: Vec::new(),
            parents: std::mem::take(&mut self.parents),
            users: 0,
            resources: std::mem::take(&mut self.resources),
            creator: self.machine.me,
        });
        handle
    }

    /// [`Self::insert`] for a CQ, QP or SRQ, whose asynchronous events go to `events`.
    pub(super) fn insert_queue(&mut self, kind: u32, number: u32, events: Events) -> Result<u32> {
        let (handle, subject) = (self.insert(kind, number), subject_of(kind));
        self.objects.get(kind, handle)?.user_handle = events.user_handle;
        let file = events.file.or_else(|| self.objects.async_events.clone());
        self.machine.host.local.listeners.add(subject, number, events.user_handle, file);
        // A new QP may still hold whatever its memory held before. It is modified before it is used.
        self.touched_queue = (kind != UVERBS_OBJECT_QP).then_some((subject, events.user_handle));
        Ok(handle)
    }

    /// Destroys an object, and gives the counts of its events that the program has read.
    pub fn destroy(
        &mut self,
        driver: &mut dyn Driver,
        kind: u32,
        handle: u32,
    ) -> Result<ib_uverbs_destroy_cq_resp> {
        let object = self.objects.get(kind, handle)?;
        require(object.users == 0 && object.groups.is_empty(), Errno::BUSY)?;
        match (kind, self.number(kind, handle)) {
            (UVERBS_OBJECT_MR, Ok(number)) => {
                _ = self.machine.strictly(|card| card.check_deregistration(number))
            }
            (UVERBS_OBJECT_QP, Ok(qpn)) => self.machine.catch_up(qpn),
            _ => {}
        }
        if let (UVERBS_OBJECT_QP, Ok(qpn)) = (kind, self.number(kind, handle)) {
            self.machine.let_peer_flush(qpn)?;
        }
        Ok(self.release(driver, handle))
    }

    pub(super) fn destroy_all(&mut self, driver: &mut dyn Driver) {
        // Before their regions and CQs go.
        for handle in self.objects.handles(UVERBS_OBJECT_QP) {
            let _ = self.number(UVERBS_OBJECT_QP, handle).map(|qpn| self.machine.catch_up(qpn));
        }
        for handle in 0..self.objects.slots.len() {
            self.release(driver, handle as u32);
        }
    }

    fn release(&mut self, driver: &mut dyn Driver, handle: u32) -> ib_uverbs_destroy_cq_resp {
        let mut read = ib_uverbs_destroy_cq_resp::default();
        let Some(object) = self.objects.slots[handle as usize].take() else { return read };
        self.objects.vacant.push(Reverse(handle));
        self.objects.count_users(&object.parents, -1);
        // What a forked child inherited stays its parent's.
        if object.creator != self.machine.me {
            return read;
        }
        let Object { kind, number, user_handle, .. } = object;
        self.machine.strictly(|card| match kind {
            UVERBS_OBJECT_QP => card.forget_qp(number),
            UVERBS_OBJECT_SRQ => card.forget_srq(number),
            UVERBS_OBJECT_MR => card.unwatch_region(number),
            _ => {}
        });
        driver.release(self, kind, number);
        if matches!(kind, UVERBS_OBJECT_CQ | UVERBS_OBJECT_QP | UVERBS_OBJECT_SRQ) {
            let listeners = &mut self.machine.host.local.listeners;
            read.async_events_reported = listeners.remove(subject_of(kind), number, user_handle);
            if kind == UVERBS_OBJECT_CQ {
                read.comp_events_reported = listeners.remove(Subject::Completion, number, user_handle);
            }
        }
        let fabric = &mut *self.machine.fabric;
        object.groups.iter().for_each(|&(_, membership)| fabric.memberships.remove(membership));
        match (object.share, kind) {
            (Some(share), _) => fabric.release_share(share),
            (_, UVERBS_OBJECT_PD) => fabric.pds.remove(number),
            (_, UVERBS_OBJECT_MR | UVERBS_OBJECT_MW) => fabric.keys.remove(number),
            (_, UVERBS_OBJECT_CQ) => fabric.cqs.remove(number),
            (_, UVERBS_OBJECT_QP) => fabric.qps.remove(number),
            (_, UVERBS_OBJECT_SRQ) => fabric.srqs.remove(number),
            _ => {}
        }
        read
    }
}

fn subject_of(kind: u32) -> Subject {
    match kind {
        UVERBS_OBJECT_CQ => Subject::Cq,
        UVERBS_OBJECT_QP => Subject::Qp,
        _ => Subject::Srq,
    }
}

/// Where a new queue's asynchronous events go.
pub(super) struct Events {
    pub user_handle: u64,
    file: Option<Arc<EventFile>>,
}

impl Events {
    pub fn to_default_file(user_handle: u64) -> Self {
        Self { user_handle, file: None }
    }

    pub fn from_attributes(arguments: &Bundle, user_handle: u32, descriptor: u32) -> Result<Self> {
        let file =
            arguments.handle(descriptor).map(|descriptor| event_file(descriptor, false)).transpose()?;
        Ok(Self { user_handle: arguments.get(user_handle), file })
    }
}

/// `lookup_get_fd_uobject`.
pub(super) fn event_file(descriptor: u32, for_completions: bool) -> Result<Arc<EventFile>> {
    let file = descriptors::get_as::<EventFile>(descriptor as i32);
    file.filter(|file| file.for_completions == for_completions).ok_or(Errno::BADF)
}
