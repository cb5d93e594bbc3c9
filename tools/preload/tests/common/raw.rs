//! Commands to the emulated kernel, byte by byte.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use ferroce_kernel_abi::uverbs::*;
use zerocopy::{Immutable, IntoBytes};

pub type Answer<T = ()> = Result<T, i32>;

pub fn errno<T>(result: std::io::Result<T>) -> Answer<T> {
    result.map_err(|error| error.raw_os_error().unwrap())
}

/// A device's file.
pub struct Raw(pub File);

impl Raw {
    pub fn open(device: u32) -> Self {
        Self(File::options().read(true).write(true).open(format!("/dev/infiniband/uverbs{device}")).unwrap())
    }

    pub fn write(&self, command: u32, body: &[u8], response_bytes: usize) -> Answer {
        let (in_words, out_words) = ((8 + body.len()) as u16 / 4, response_bytes as u16 / 4);
        let bytes = [ib_uverbs_cmd_hdr { command, in_words, out_words }.as_bytes(), body].concat();
        errno((&self.0).write(&bytes)).map(|written| assert_eq!(written, bytes.len()))
    }

    /// A command whose request is a response pointer followed by `rest`.
    pub fn ask(&self, command: u32, rest: &[u8], response_bytes: usize) -> Answer<Vec<u32>> {
        let mut response = vec![0u32; response_bytes / 4];
        let pointer = response.as_mut_ptr() as u64;
        self.write(command, &[pointer.as_bytes(), rest].concat(), response_bytes).map(|()| response)
    }

    /// Gives a `write` command from a `core` request, which starts with the response pointer, and the driver's part.
    pub fn create(
        &self,
        command: u32,
        core: &(impl IntoBytes + Immutable),
        driver: &(impl IntoBytes + Immutable),
        response_bytes: usize,
    ) -> Answer<Vec<u32>> {
        self.ask(command, &[&core.as_bytes()[8..], driver.as_bytes()].concat(), response_bytes)
    }

    pub fn method(&self, object: u32, method: u32, driver_id: u32, attributes: &[ib_uverbs_attr]) -> Answer {
        let (length, num_attrs) = (24 + size_of_val(attributes) as u16, attributes.len() as u16);
        let (object_id, method_id) = (object as u16, method as u16);
        let header =
            ib_uverbs_ioctl_hdr { length, object_id, method_id, num_attrs, driver_id, ..Default::default() };
        let mut bytes = [header.as_bytes(), attributes.as_bytes()].concat();
        // SAFETY: the buffer is as long as its header says.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), RDMA_VERBS_IOCTL.into(), bytes.as_mut_ptr()) };
        if result == 0 { Ok(()) } else { errno(Err(std::io::Error::last_os_error())) }
    }
}
