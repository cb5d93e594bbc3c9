//! The arguments of one command, whichever way it came.
//!
//! Inputs are copied in before the command runs and outputs are copied out after it, so a handler
//! never touches the program's memory. A `write` command looks as if it came by `INVOKE_WRITE`.

use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::report;
use crate::{Errno, Result, require};

/// One argument.
#[derive(Clone, Debug)]
pub enum Value {
    /// Bytes from the program.
    Input(Vec<u8>),
    /// A buffer of the program's.
    Output {
        /// Where it is.
        address: u64,
        /// How long it is.
        capacity: usize,
        /// What the command put at its start.
        written: Option<Vec<u8>>,
    },
    /// A handle or a descriptor from the program.
    Object(i64),
    /// The handle or descriptor of what the command created.
    Created(Option<i64>),
}

/// A command and its arguments.
#[derive(Clone, Debug, Default)]
pub struct Bundle {
    /// `UVERBS_OBJECT_*`.
    pub object: u32,
    /// `UVERBS_METHOD_*`.
    pub method: u32,
    /// It came by `write`, not by `ioctl`.
    pub by_write: bool,
    /// The arguments that the method knows, by attribute id.
    pub attributes: Vec<(u32, Value)>,
}

/// A structure from the start of `bytes`, with zeros for what is missing.
fn padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}

/// Whether all bytes from `offset` on are zero (`ib_is_buffer_cleared`).
pub fn cleared_from(bytes: &[u8], offset: usize) -> bool {
    bytes.iter().skip(offset).all(|&byte| byte == 0)
}

impl Bundle {
    /// An argument, if it was given.
    pub fn value(&self, id: u32) -> Option<&Value> {
        self.attributes.iter().find(|(known, _)| *known == id).map(|(_, value)| value)
    }

    fn value_mut(&mut self, id: u32) -> Option<&mut Value> {
        self.attributes.iter_mut().find(|(known, _)| *known == id).map(|(_, value)| value)
    }

    /// Whether an argument was given.
    pub fn has(&self, id: u32) -> bool {
        self.value(id).is_some()
    }

    /// The bytes of an input, or none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.value(id) {
            Some(Value::Input(bytes)) => bytes,
            _ => &[],
        }
    }

    /// An input, with zeros for what is missing.
    pub fn get<T: FromBytes + IntoBytes>(&self, id: u32) -> T {
        padded(self.bytes(id))
    }

    /// An input that must be there (`uverbs_copy_from`).
    pub fn need<T: FromBytes + IntoBytes>(&self, id: u32) -> Result<T> {
        require(self.has(id), Errno::NOENT).map(|()| self.get(id))
    }

    /// A set of flags, of which only `allowed` may be set (`uverbs_get_flags64`).
    pub fn flags(&self, id: u32, allowed: u32) -> Result<u32> {
        let flags: u64 = self.get(id);
        require(matches!(self.bytes(id).len(), 0 | 4 | 8) && flags & !u64::from(allowed) == 0, Errno::INVAL)?;
        Ok(flags as u32)
    }

    /// A constant that must fit a `T` (`uverbs_get_const`).
    pub fn constant<T: TryFrom<u64>>(&self, id: u32) -> Result<T> {
        self.get::<u64>(id).try_into().map_err(|_| Errno::INVAL)
    }

    /// A handle or descriptor, if it was given. One that is out of range names nothing.
    pub fn handle(&self, id: u32) -> Option<u32> {
        match self.value(id) {
            Some(&Value::Object(handle)) => Some(handle.try_into().unwrap_or(u32::MAX)),
            _ => None,
        }
    }

    /// A handle that must be there.
    pub fn need_handle(&self, id: u32) -> Result<u32> {
        self.handle(id).ok_or(Errno::NOENT)
    }

    /// The length of an output, or 0.
    pub fn capacity(&self, id: u32) -> usize {
        match self.value(id) {
            Some(&Value::Output { capacity, .. }) => capacity,
            _ => 0,
        }
    }

    /// Fills as much of an output as `value` covers (`uverbs_copy_to`).
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, id: u32, value: &T) {
        if let Some(Value::Output { capacity, written, .. }) = self.value_mut(id) {
            *written = Some(value.as_bytes()[..size_of_val(value).min(*capacity)].to_vec());
        }
    }

    /// Fills an output, with zeros beyond `value` (`uverbs_copy_to_struct_or_zero`).
    pub fn put_padded<T: IntoBytes + Immutable + ?Sized>(&mut self, id: u32, value: &T) {
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(self.capacity(id), 0);
        self.put(id, &bytes[..]);
    }

    /// Tells the program the handle or descriptor of a new object.
    pub fn put_created(&mut self, id: u32, handle: impl Into<i64>) {
        if let Some(Value::Created(created)) = self.value_mut(id) {
            *created = Some(handle.into());
        }
    }

    /// The core's part of a `write` command (`uverbs_request` in core/uverbs_cmd.c).
    pub fn request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        require(cleared_from(self.bytes(UVERBS_ATTR_CORE_IN), size_of::<T>()), Errno::OPNOTSUPP)?;
        Ok(self.get(UVERBS_ATTR_CORE_IN))
    }

    /// The `response_length` of an extended command that answers with a `T`.
    pub fn response_length<T>(&self) -> u32 {
        self.capacity(UVERBS_ATTR_CORE_OUT).min(size_of::<T>()) as u32
    }

    /// Gives the core's part of the response to a `write` command (`uverbs_response`).
    pub fn respond<T: IntoBytes + Immutable>(&mut self, response: T) -> Result<()> {
        self.put_padded(UVERBS_ATTR_CORE_OUT, &response);
        Ok(())
    }

    /// The driver's part of the input: `udata->inbuf`.
    pub fn driver_bytes(&self) -> &[u8] {
        self.bytes(UVERBS_ATTR_UHW_IN)
    }

    /// The driver's part of the input, with zeros for what is missing.
    pub fn driver_request<T: FromBytes + IntoBytes>(&self) -> T {
        self.get(UVERBS_ATTR_UHW_IN)
    }

    /// The driver's part of the input, where the driver reads all of a `T` without looking at the length.
    pub fn whole_driver_request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        overrun("read", size_of::<T>(), self.driver_bytes().len())?;
        Ok(self.driver_request())
    }

    /// The room for the driver's part of the response: `udata->outlen`.
    pub fn driver_capacity(&self) -> usize {
        self.capacity(UVERBS_ATTR_UHW_OUT)
    }

    /// Gives as much of the driver's response as there is room for.
    pub fn driver_respond<T: IntoBytes + Immutable + ?Sized>(&mut self, response: &T) {
        self.put(UVERBS_ATTR_UHW_OUT, response);
    }

    /// Gives the driver's response, where the driver writes all of it without looking at the length.
    pub fn whole_driver_respond<T: IntoBytes + Immutable + ?Sized>(&mut self, response: &T) -> Result<()> {
        overrun("write", size_of_val(response), self.driver_capacity())?;
        self.driver_respond(response);
        Ok(())
    }
}

/// Linux would go past the end of the program's buffer in silence. We refuse.
fn overrun(verb: &str, needed: usize, given: usize) -> Result<()> {
    require(given >= needed, Errno::FAULT).inspect_err(|_| {
        report(format!("Linux's driver would {verb} {needed} bytes of a command's buffer that has {given}"));
    })
}
