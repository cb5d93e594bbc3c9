//! One call of the uverbs ioctl, built on the stack.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use ferroce_kernel_abi::uverbs::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Kernel;
use crate::{Error, Result};

/// No method that we call has more attributes.
const MOST_ATTRIBUTES: usize = 16;

/// The driver's own part of a command and of its answer.
#[derive(Default)]
pub struct DriverData<'a> {
    request: &'a [u8],
    answer: &'a mut [u8],
}

impl<'a> DriverData<'a> {
    /// Either part may be `()`. An older kernel leaves the end of `answer` as it was.
    pub fn new(
        request: &'a (impl IntoBytes + Immutable),
        answer: &'a mut (impl FromBytes + IntoBytes),
    ) -> Self {
        Self { request: request.as_bytes(), answer: answer.as_mut_bytes() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.request.is_empty() && self.answer.is_empty()
    }
}

/// A method and its arguments. It borrows whatever the kernel will read or write.
#[repr(C)]
pub struct Method<'a> {
    header: ib_uverbs_ioctl_hdr,
    /// The header says how many are filled in.
    attributes: [MaybeUninit<ib_uverbs_attr>; MOST_ATTRIBUTES],
    kernel: &'a Kernel,
    too_long: bool,
    answers: PhantomData<&'a mut [u8]>,
}

impl<'a> Method<'a> {
    pub(super) fn new(kernel: &'a Kernel, object: u32, method: u32) -> Self {
        let header = ib_uverbs_ioctl_hdr {
            object_id: object as u16,
            method_id: method as u16,
            driver_id: kernel.driver_id,
            ..Default::default()
        };
        let attributes = [const { MaybeUninit::uninit() }; MOST_ATTRIBUTES];
        Self { header, attributes, kernel, too_long: false, answers: PhantomData }
    }

    fn push(&mut self, id: u32, length: usize, data: u64) -> &mut Self {
        self.too_long |= length > usize::from(u16::MAX);
        self.attributes[usize::from(self.header.num_attrs)].write(ib_uverbs_attr {
            attr_id: id as u16,
            len: length as u16,
            flags: UVERBS_ATTR_F_MANDATORY as u16,
            data,
            ..Default::default()
        });
        self.header.num_attrs += 1;
        self
    }

    /// An integer of up to eight bytes. An enumeration's constant must be a `u64`.
    pub fn value<T: Into<u64>>(&mut self, id: u32, value: T) -> &mut Self {
        self.push(id, size_of::<T>(), value.into())
    }

    /// One alternative of an attribute that has several, none of which carries data.
    pub fn choice(&mut self, id: u32, alternative: u8) -> &mut Self {
        let index = usize::from(self.header.num_attrs);
        self.push(id, 0, 0);
        // SAFETY: `push` has filled it in.
        unsafe { self.attributes[index].assume_init_mut() }.elem_id = alternative;
        self
    }

    /// A structure for the kernel to read. An empty one is left out.
    pub fn input(&mut self, id: u32, input: &'a (impl IntoBytes + Immutable + ?Sized)) -> &mut Self {
        let bytes = input.as_bytes();
        let mut inline = 0u64;
        match inline.as_mut_bytes().get_mut(..bytes.len()) {
            Some([]) => self,
            Some(start) => {
                start.copy_from_slice(bytes);
                self.push(id, bytes.len(), inline)
            }
            None => self.push(id, bytes.len(), bytes.as_ptr() as u64),
        }
    }

    /// A structure for the kernel to fill. An empty one is left out.
    pub fn output(&mut self, id: u32, output: &'a mut (impl FromBytes + IntoBytes + ?Sized)) -> &mut Self {
        match output.as_mut_bytes() {
            [] => self,
            bytes => self.push(id, bytes.len(), bytes.as_mut_ptr() as u64),
        }
    }

    /// An existing object, if there is one.
    pub fn object(&mut self, id: u32, handle: impl Into<Option<u32>>) -> &mut Self {
        match handle.into() {
            Some(handle) => self.push(id, 0, handle.into()),
            None => self,
        }
    }

    /// An open file, if there is one.
    pub fn file(&mut self, id: u32, file: impl Into<Option<RawFd>>) -> &mut Self {
        self.object(id, file.into().map(|file| file as u32))
    }

    /// The driver's own data.
    pub fn driver(&mut self, data: DriverData<'a>) -> &mut Self {
        self.input(UVERBS_ATTR_UHW_IN, data.request).output(UVERBS_ATTR_UHW_OUT, data.answer)
    }

    /// Calls the method.
    pub fn call(&mut self) -> Result<()> {
        if self.too_long {
            return Err(Error(libc::EINVAL));
        }
        let attributes = usize::from(self.header.num_attrs) * size_of::<ib_uverbs_attr>();
        self.header.length = (size_of::<ib_uverbs_ioctl_hdr>() + attributes) as u16;
        // SAFETY: `self` starts with the header and the attributes, and borrows all that they point at.
        match unsafe { libc::ioctl(self.kernel.file, RDMA_VERBS_IOCTL as _, std::ptr::from_mut(self)) } {
            0 => Ok(()),
            _ => Err(Error::last()),
        }
    }

    /// Calls a method that makes an object or a file, which it returns in attribute `id`.
    pub fn create(&mut self, id: u32) -> Result<u32> {
        let created = usize::from(self.header.num_attrs);
        self.push(id, 0, 0).call()?;
        // SAFETY: `push` has filled it in.
        Ok(unsafe { self.attributes[created].assume_init_ref() }.data as u32)
    }
}
