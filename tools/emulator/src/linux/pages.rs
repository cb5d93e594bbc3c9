//! Memory that belongs to a device and that programs map: BAR pages, clocks, device memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::process::{Pid, getpid};

use super::descriptors::MapRequest;
use crate::fd::PrivateFd;
use crate::{Errno, Result, require};

/// One sparse file, so that pages cost no descriptors.
#[derive(Default)]
pub struct PagePool {
    file: Option<Arc<PrivateFd>>,
    end: u64,
}

impl PagePool {
    /// New pages of zeros, enough for `length` bytes.
    pub fn allocate(&mut self, length: usize) -> Result<Arc<Pages>> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(PrivateFd::new(rustix::fs::memfd_create(
                "ferroce-bar",
                MemfdFlags::CLOEXEC,
            )?))),
        };
        let (offset, length) = (self.end, length.next_multiple_of(rustix::param::page_size()));
        rustix::fs::ftruncate(file, offset + length as u64)?;
        let view =
            MmapOptions::new().offset(offset).len(length).map_raw(&**file).map_err(|_| Errno::NOMEM)?;
        self.end += length as u64;
        Ok(Arc::new(Pages { file: file.clone(), offset, view, creator: getpid() }))
    }
}

/// Pages of a device.
pub struct Pages {
    file: Arc<PrivateFd>,
    offset: u64,
    view: MmapRaw,
    creator: Pid,
}

impl Pages {
    /// Where the device sees them. The program's mappings are others, with their own rights.
    pub fn address(&self) -> u64 {
        self.view.as_ptr() as u64
    }

    /// The pages, as words that the program may use at the same time.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the view is aligned, writable and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.view.as_ptr().cast(), self.view.len() / 8) }
    }

    /// # Safety
    /// With `MAP_FIXED`, nothing may be using what is mapped at the address.
    pub unsafe fn map(&self, request: MapRequest) -> Result<u64> {
        require(request.length <= self.view.len(), Errno::INVAL)?;
        let MapRequest { address, length, protection, flags, .. } = request;
        // SAFETY: the caller vouches for the address.
        let mapped =
            unsafe { rustix::mm::mmap(address as _, length, protection, flags, &self.file, self.offset) };
        Ok(mapped? as u64)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A forked child leaves them to its parent.
        if getpid() == self.creator {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, hole, self.offset, self.view.len() as u64);
        }
    }
}
