//! The `ioctl` front end (core/uverbs_ioctl.c).

use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromBytes, IntoBytes};

use super::bundle::cleared_from;
use super::{Bundle, Handler, Value, methods};
use crate::device::model::Model;
use crate::fabric::Linux;
use crate::linux::driver::module_for;
use crate::linux::memory::ProcessMemory;
use crate::{Errno, Result, require};

/// What kind of argument an attribute is.
#[derive(Clone, Copy)]
pub enum AttributeType {
    /// An input whose length is within these bounds.
    Input(usize, usize),
    /// An input of at least the first length, which is zero beyond the second.
    Structure(usize, usize),
    /// An output whose length is within these bounds.
    Output(usize, usize),
    /// A handle or a descriptor.
    Object,
    /// The handle or descriptor that the method creates.
    Created,
}

/// An attribute of a method.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Attribute {
    pub id: u32,
    pub kind: AttributeType,
    pub mandatory: bool,
    pub since: Linux,
}

impl Attribute {
    /// A mandatory attribute.
    pub const fn new(id: u32, kind: AttributeType) -> Self {
        Self { id, kind, mandatory: true, since: Linux::V5_10 }
    }

    /// `UVERBS_ATTR_PTR_IN` of one size. `UVERBS_ATTR_CONST_IN` is this with 8.
    pub const fn input(id: u32, size: usize) -> Self {
        Self::new(id, AttributeType::Input(size, size))
    }

    /// `UVERBS_ATTR_FLAGS_IN`.
    pub const fn flags(id: u32) -> Self {
        Self::new(id, AttributeType::Input(4, 8)).optional()
    }

    /// `UVERBS_ATTR_PTR_OUT` of one size.
    pub const fn output(id: u32, size: usize) -> Self {
        Self::new(id, AttributeType::Output(size, size))
    }

    /// `UVERBS_ATTR_PTR_OUT` of at least this size.
    pub const fn output_from(id: u32, size: usize) -> Self {
        Self::new(id, AttributeType::Output(size, usize::MAX))
    }

    /// `UVERBS_ATTR_IDR` or `UVERBS_ATTR_FD` of an object that exists.
    pub const fn object(id: u32) -> Self {
        Self::new(id, AttributeType::Object)
    }

    /// `UVERBS_ATTR_IDR` or `UVERBS_ATTR_FD` with `UVERBS_ACCESS_NEW`.
    pub const fn created(id: u32) -> Self {
        Self::new(id, AttributeType::Created)
    }

    /// Makes the attribute optional.
    pub const fn optional(self) -> Self {
        Self { mandatory: false, ..self }
    }

    /// Makes it unknown to kernels before `since`.
    pub const fn since(self, since: Linux) -> Self {
        Self { since, ..self }
    }

    fn read(&self, given: &ib_uverbs_attr, user: &ProcessMemory) -> Result<Value> {
        require(given.elem_id == 0 && given.reserved == 0, Errno::INVAL)?;
        let length = usize::from(given.len);
        let within = |least, most| require((least..=most).contains(&length), Errno::INVAL);
        let input = || match given.data.as_bytes().get(..length) {
            Some(inline) => Ok(inline.to_vec()),
            None => read_bytes(user, given.data, length),
        };
        match self.kind {
            AttributeType::Input(least, most) => within(least, most).and_then(|()| input()).map(Value::Input),
            AttributeType::Structure(least, known) => {
                let bytes = within(least, usize::MAX).and_then(|()| input())?;
                require(cleared_from(&bytes, known), Errno::OPNOTSUPP).map(|()| Value::Input(bytes))
            }
            AttributeType::Output(least, most) => within(least, most).map(|()| Value::Output {
                address: given.data,
                capacity: length,
                written: None,
            }),
            AttributeType::Object => within(0, 0).map(|()| Value::Object(given.data as i64)),
            AttributeType::Created => within(0, 0).map(|()| Value::Created(None)),
        }
    }
}

pub(super) fn read_bytes(user: &ProcessMemory, address: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    user.read(address, &mut bytes).map(|()| bytes)
}

/// A method. A model's own entry may add attributes to one of the core's.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Method {
    pub object: u32,
    pub id: u32,
    pub since: Linux,
    pub attributes: &'static [Attribute],
    pub(super) handler: Handler,
}

impl Method {
    /// A method that [`crate::linux::driver::Driver::invoke`] serves, or more attributes for one of the core's.
    pub const fn of_driver(object: u32, id: u32, attributes: &'static [Attribute]) -> Self {
        Self::new(object, id, |call, driver| driver.invoke(call), attributes)
    }

    pub(super) const fn new(
        object: u32,
        id: u32,
        handler: Handler,
        attributes: &'static [Attribute],
    ) -> Self {
        Self { object, id, since: Linux::V5_10, attributes, handler }
    }

    /// Makes it unknown to kernels before `since`.
    pub const fn since(self, since: Linux) -> Self {
        Self { since, ..self }
    }
}

/// An `ioctl` that has been read and checked.
pub(super) struct Request {
    pub handler: Handler,
    /// For each of the bundle's attributes: where it is in the program's memory, and what it held.
    places: Vec<(u64, ib_uverbs_attr)>,
}

impl Request {
    /// `ib_uverbs_ioctl`, `ib_uverbs_cmd_verbs` and `uverbs_set_attr`.
    pub fn read(
        bundle: &mut Bundle,
        user: &ProcessMemory,
        address: u64,
        model: &dyn Model,
        linux: Linux,
    ) -> Result<Self> {
        const HEADER: usize = size_of::<ib_uverbs_ioctl_hdr>();
        const ATTRIBUTE: usize = size_of::<ib_uverbs_attr>();
        let header: ib_uverbs_ioctl_hdr = user.get(address)?;
        (bundle.object, bundle.method) = (header.object_id.into(), header.method_id.into());
        let (length, list) = (usize::from(header.length), usize::from(header.num_attrs) * ATTRIBUTE);
        require(length <= rustix::param::page_size() && length == HEADER + list, Errno::INVAL)?;
        require(header.reserved1 == 0 && header.reserved2 == 0, Errno::PROTONOSUPPORT)?;
        require(header.driver_id == model.identity().driver_id, Errno::INVAL)?;

        let all = methods::METHODS.iter().chain(module_for(model).methods);
        let id = (bundle.object, bundle.method);
        let entries = all.filter(|method| (method.object, method.id) == id && method.since <= linux);
        let handler = entries.clone().next().ok_or(Errno::PROTONOSUPPORT)?.handler;
        let known = entries.flat_map(|method| method.attributes).filter(|attribute| attribute.since <= linux);

        let (first, mut places) = (address + HEADER as u64, Vec::new());
        for (place, bytes) in
            (first..).step_by(ATTRIBUTE).zip(read_bytes(user, first, list)?.chunks(ATTRIBUTE))
        {
            let given = ib_uverbs_attr::read_from_bytes(bytes).map_err(|_| Errno::INVAL)?;
            let Some(attribute) = known.clone().find(|attribute| attribute.id == u32::from(given.attr_id))
            else {
                require(u32::from(given.flags) & UVERBS_ATTR_F_MANDATORY == 0, Errno::PROTONOSUPPORT)?;
                continue;
            };
            require(!bundle.has(attribute.id), Errno::INVAL)?;
            bundle.attributes.push((attribute.id, attribute.read(&given, user)?));
            places.push((place, given));
        }
        require(
            known.clone().all(|attribute| !attribute.mandatory || bundle.has(attribute.id)),
            Errno::INVAL,
        )?;
        Ok(Self { handler, places })
    }

    /// The attributes that get a new handle or the mark of a valid output, with their addresses.
    pub fn changed_attributes(&self, bundle: &Bundle) -> Vec<(u64, ib_uverbs_attr)> {
        let mut changed = Vec::new();
        for (&(place, mut attribute), (id, value)) in self.places.iter().zip(&bundle.attributes) {
            match *value {
                Value::Created(Some(handle)) => attribute.data = handle as u64,
                Value::Output { ref written, .. } if written.is_some() || *id == UVERBS_ATTR_UHW_OUT => {
                    attribute.flags |= UVERBS_ATTR_F_VALID_OUTPUT as u16;
                }
                _ => continue,
            }
            changed.push((place, attribute));
        }
        changed
    }
}
