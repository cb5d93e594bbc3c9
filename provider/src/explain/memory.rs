//! Why memory could not be registered, and how a request misses what is.

use std::fmt::{self, Display};

use ferroce_verbs_abi::*;

use super::limits;
use super::names::ACCESS;
use crate::device::{Device, Region};
use crate::hw::page_size;
use crate::report::{count, last, size};
use crate::{Error, decline, refuse};

/// Explains the kernel's refusal to register memory.
pub fn explain(device: &Device, start: u64, length: u64, access: u32, error: Error) {
    const NEED_LOCAL_WRITE: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    const OPTIONAL: u32 = 0x3ff * IBV_ACCESS_OPTIONAL_FIRST;
    const NEWER: u32 = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT;
    let subject = format_args!("cannot register {} at {start:#x}", size(length));
    let flags = |mask: u32| ACCESS.bits("IBV_ACCESS_", access & mask);
    let unknown = !(OPTIONAL | (2 * IBV_ACCESS_FLUSH_PERSISTENT - 1));
    let most =
        device.kernel.query_device(Default::default()).map_or(u64::MAX, |answer| answer.base.max_mr_size);
    match error.0 {
        errno @ libc::EINVAL if access & NEED_LOCAL_WRITE != 0 && access & IBV_ACCESS_LOCAL_WRITE == 0 => {
            refuse!(device, errno, "{subject}: {} needs IBV_ACCESS_LOCAL_WRITE too.", flags(NEED_LOCAL_WRITE))
        }
        errno @ libc::EINVAL if access & unknown != 0 => {
            refuse!(device, errno, "{subject}: {} is not an access flag.", flags(unknown))
        }
        errno @ (libc::EINVAL | libc::EOPNOTSUPP) if access & NEWER != 0 => {
            decline!(device, errno, "{subject}: the device, or its kernel driver, refuses {}.", flags(NEWER))
        }
        errno @ libc::EINVAL if length == 0 => refuse!(device, errno, "{subject}: a region cannot be empty."),
        errno @ libc::EINVAL if length > most || start.checked_add(length).is_none() => {
            refuse!(device, errno, "{subject}: the most there is {}.", size(most.min(!start)))
        }
        errno => {
            let page = page_size() as u64;
            let pages = length.saturating_add(start % page).div_ceil(page);
            limits::locked_memory(device, subject, pages.saturating_mul(page), 0, error);
            if last::is_pending() || !matches!(errno, libc::EFAULT | libc::EACCES | libc::ENOMEM) {
                return;
            }
            // hns_roce gives ENOMEM for any failure to pin.
            refuse!(
                device,
                errno,
                "{subject}: the kernel cannot pin it. Part of it may be unmapped{}, a mapping of a file, or GPU memory \
                 without a peer-memory driver.{}",
                if access & IBV_ACCESS_LOCAL_WRITE == 0 { "" } else { ", read-only" },
                if errno == libc::ENOMEM { " Or the kernel or the NIC has run out of memory." } else { "" }
            )
        }
    };
}

/// A request's use of some memory.
#[derive(Clone, Copy)]
pub(super) struct MemoryAccess {
    pub address: u64,
    pub length: u64,
    pub key: u32,
    /// The key is an rkey.
    pub remote: bool,
    /// The `IBV_ACCESS_*` that it needs.
    pub needs: u32,
    /// Its QP's protection domain.
    pub pd: Option<u32>,
}

impl Region {
    fn covers(&self, access: &MemoryAccess) -> bool {
        let offset = access.address.checked_sub(self.start);
        self.pd.is_some()
            && offset.and_then(|at| at.checked_add(access.length)).is_some_and(|end| end <= self.length)
    }
}

impl Display for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} at {:#x}", count(self.length, "byte"), self.start)
    }
}

impl MemoryAccess {
    /// A clause on how this misses the context's regions, if it is known to.
    pub fn miss(self, device: &Device) -> Option<impl Display + use<>> {
        let (objects, Self { address, length, key, .. }) = (device.registry.lock(), self);
        let (name, key_of): (_, fn(&Region) -> u32) =
            if self.remote { ("rkey", |region| region.rkey) } else { ("lkey", |region| region.lkey) };
        let named = objects.regions().find(|region| key_of(region) == key);
        let former = objects.former_regions().find(|region| key_of(region) == key);
        let covering = objects.regions().find(|region| region.covers(&self) && region.pd == self.pd);
        let is_fine = match named {
            Some(region @ Region { pd, access, .. }) => {
                pd.is_none() || pd == self.pd && region.covers(&self) && self.needs & !access == 0
            }
            None => objects.incomplete || self.remote && objects.has_windows && former.is_none(),
        };
        let clause = fmt::from_fn(move |out| {
            match (named, former) {
                (None, Some(region)) => {
                    write!(out, "the region with {name} {key:#x} ({region}) was deregistered")
                }
                (None, None) => write!(out, "no registered region has {name} {key:#x}"),
                (Some(region), _) if region.pd != self.pd => {
                    write!(out, "the region with {name} {key:#x} is in another protection domain than the QP")
                }
                (Some(region), _) if region.covers(&self) => {
                    let lacking = ACCESS.bits("IBV_ACCESS_", self.needs & !region.access);
                    return write!(out, "the region with {name} {key:#x} was registered without {lacking}");
                }
                (Some(region), _) => {
                    let (verb, bytes, side) = match address.checked_sub(region.start) {
                        None => ("starts", region.start - address, "before"),
                        Some(offset) => ("ends", offset.saturating_add(length) - region.length, "past"),
                    };
                    let bytes = count(bytes, "byte");
                    write!(out, "the buffer {verb} {bytes} {side} the region with {name} {key:#x} ({region})")
                }
            }?;
            match covering {
                Some(region) => {
                    write!(out, "; the buffer lies in the one with {name} {:#x}", key_of(&region))
                }
                None => Ok(()),
            }
        });
        (!is_fine && length != 0).then_some(clause)
    }
}
