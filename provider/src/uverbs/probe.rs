//! Whether the kernel is new enough. Distributions backport RDMA, so its release number does not tell.

use ferroce_kernel_abi::uverbs::{UVERBS_METHOD_QUERY_GID_TABLE, UVERBS_OBJECT_DEVICE};

use super::Kernel;
use crate::Error;

impl Kernel {
    /// Whether the kernel has the ioctl methods that we rely on. It needs no context, and makes none.
    ///
    /// This calls the newest of them, from Linux 5.10, without its mandatory attributes. A kernel that has the method
    /// answers EINVAL. An older one answers EPROTONOSUPPORT, or ENOTTY if it has no uverbs ioctl at all.
    pub fn has_required_methods(&self) -> bool {
        self.method(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE).call() == Err(Error(libc::EINVAL))
    }
}
