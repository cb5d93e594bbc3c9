//! The buffers of `ibv_alloc_buf`, which a parent domain's allocator may supply.

use std::ffi::c_int;

use ferroce_verbs_abi::ibv_pd;

use super::Pd;
use crate::ffi::Public;
use crate::hw::heap::Place;
use crate::hw::{DataBuffer, Purpose};
use crate::nic::Nic;
use crate::{Result, refuse};

/// libibverbs' private `struct ibv_buf`, which it reads to register the buffer and to free it.
#[repr(C)]
struct Description {
    address: u64,
    bytes: usize,
    pd: *mut ibv_pd,
    dmabuf_fd: c_int,
}

/// A buffer for the program's data.
#[repr(C)]
pub struct Buffer {
    public: Public<Description>,
    memory: DataBuffer,
}

impl Buffer {
    /// `ibv_alloc_buf`.
    pub fn alloc<N: Nic>(pd: &'static Pd<N>, bytes: usize) -> Result<&'static Self> {
        if bytes == 0 {
            return Err(refuse!(pd.context().device, libc::EINVAL, "a buffer needs at least one byte."));
        }
        // Stock mlx5 tells the allocator no type of resource for these.
        let (place, memory) = (Place::new()?, pd.memory().data(bytes, Purpose(0))?);
        let public = Description { address: memory.address(), bytes, pd: pd.as_ptr(), dmabuf_fd: -1 };
        Ok(place.fill(Self { public: Public::new(public), memory }))
    }

    /// Where the buffer starts.
    pub fn address(&self) -> u64 {
        self.memory.address()
    }
}
