//! Protection domains, memory regions and windows (core/uverbs_cmd.c, core/uverbs_std_types_mr.c).

use std::sync::Arc;

use ferroce_kernel_abi::uverbs::*;
use memmap2::MmapOptions;
use zerocopy::{FromBytes, FromZeros};

use super::Call;
use super::limits::Limited;
use crate::fabric::{Access, Key, KeyKind, Linux, Pd};
use crate::linux::driver::Driver;
use crate::linux::memory::{check_mapped, pages_of};
use crate::{Errno, Result, require};

/// `enum ib_odp_general_cap_bits`.
const ON_DEMAND_PAGING: u64 = 1;
const IMPLICIT_ON_DEMAND_PAGING: u64 = 2;

/// Where the bytes of an allocation of device memory are, in the device's view.
struct DeviceMemory {
    address: u64,
    length: u64,
}

pub(super) fn alloc_pd(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    call.arguments.request::<ib_uverbs_alloc_pd>()?;
    call.reserve(Limited::Pd)?;
    let (number, me) = (call.machine.fabric.pds.vacant()?, call.machine.me);
    driver.alloc_pd(call, number)?;
    call.machine.fabric.pds.put(number, me, Pd { device: call.device });
    let pd_handle = call.insert(UVERBS_OBJECT_PD, number);
    call.arguments.respond(ib_uverbs_alloc_pd_resp { pd_handle, driver_data: [] })
}

/// `ib_check_mr_access` in include/rdma/ib_verbs.h.
fn access(call: &Call, flags: u32) -> Result<Access> {
    let access = Access::from_bits(flags).ok_or(Errno::INVAL)?;
    let written_remotely = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    require(!written_remotely || access.contains(Access::LOCAL_WRITE), Errno::INVAL)?;
    let paging = call.model().attributes().odp_caps.general_caps & ON_DEMAND_PAGING != 0;
    let unsupported = if call.linux() >= Linux::V6_12 { Errno::OPNOTSUPP } else { Errno::INVAL };
    require(paging || !access.contains(Access::ON_DEMAND), unsupported)?;
    require(!access.intersects(Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT), unsupported)?;
    Ok(access)
}

fn same_page_offset(address: u64, start: u64) -> Result<()> {
    require((address ^ start).is_multiple_of(rustix::param::page_size() as u64), Errno::INVAL)
}

/// Checks the memory of a region, as `ib_umem_get` or `ib_umem_odp_get` would.
fn back(call: &mut Call, driver: &dyn Driver, key: &mut Key) -> Result<()> {
    if key.access.needs_writable_pages() && key.length != u64::MAX {
        crate::linux::checkers::mark_written(key.target, key.length);
    }
    if !key.access.contains(Access::ON_DEMAND) {
        key.pinned_for_writing = key.access.needs_writable_pages();
        call.pin_region(key.target, key.length, key.pinned_for_writing)
            .map_err(|error| driver.refuse_pages(error))
    } else if (key.target, key.length) == (0, u64::MAX) {
        let implicit = call.model().attributes().odp_caps.general_caps & IMPLICIT_ON_DEMAND_PAGING != 0;
        require(implicit && key.start == 0 && !key.access.contains(Access::HUGE_PAGES), Errno::INVAL)
    } else {
        pages_of(key.target, key.length).map(drop)
    }
}

/// Stores a key, and gives its handle and its value.
fn insert(call: &mut Call, driver: &mut dyn Driver, mut key: Key) -> Result<(u32, u32)> {
    call.reserve(if key.is_window() { Limited::Mw } else { Limited::Mr })?;
    let (me, fabric) = (call.machine.me, &mut *call.machine.fabric);
    fabric.key_tag = fabric.key_tag.wrapping_add(1);
    key.tag = fabric.key_tag;
    driver.create_key(call, &mut key)?;
    let number = call.machine.fabric.keys.insert(me, key)?;
    call.machine.strictly(|card| card.watch_region(number));
    let handle = call.insert(if key.is_window() { UVERBS_OBJECT_MW } else { UVERBS_OBJECT_MR }, number);
    Ok((handle, key.value(number)))
}

pub(super) fn register(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let ib_uverbs_reg_mr { start: target, length, hca_va: start, pd_handle, access_flags, .. } =
        call.arguments.request()?;
    same_page_offset(target, start)?;
    let (access, pd) = (access(call, access_flags)?, call.parent(UVERBS_OBJECT_PD, pd_handle)?);
    let mut key = Key { pd, access, start, length, target, ..Key::new_zeroed() };
    back(call, driver, &mut key)?;
    let (mr_handle, value) = insert(call, driver, key)?;
    call.arguments.respond(ib_uverbs_reg_mr_resp { mr_handle, lkey: value, rkey: value, driver_data: [] })
}

pub(super) fn reregister(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    const TRANSLATION: u32 = 1;
    const PD: u32 = 2;
    const ACCESS: u32 = 4;
    let request: ib_uverbs_rereg_mr = call.arguments.request()?;
    require(request.flags != 0, Errno::INVAL)?;
    require(request.flags & !(TRANSLATION | PD | ACCESS) == 0, Errno::OPNOTSUPP)?;
    let number = call.number(UVERBS_OBJECT_MR, request.mr_handle)?;
    let old = call.machine.fabric.keys[number];
    let mut key = old;
    require(key.kind != KeyKind::DeviceMemory, Errno::INVAL)?;
    if request.flags & ACCESS != 0 {
        key.access = access(call, request.access_flags)?;
    }
    if request.flags & PD != 0 {
        key.pd = call.objects.get(UVERBS_OBJECT_PD, request.pd_handle)?.number;
    }
    if request.flags & TRANSLATION != 0 {
        same_page_offset(request.start, request.hca_va)?;
        (key.kind, key.target, key.start, key.length) =
            (KeyKind::Region, request.start, request.hca_va, request.length);
        back(call, driver, &mut key)?;
    } else {
        // `ib_umem_check_rereg` in core/umem.c.
        let is_writable = old.pinned_for_writing || old.access.needs_writable_pages();
        require(
            is_writable || !key.access.needs_writable_pages() || call.linux() < Linux::V6_12,
            Errno::ACCESS,
        )?;
        require(!(key.access ^ old.access).contains(Access::ON_DEMAND), Errno::OPNOTSUPP)?;
    }
    if request.flags & ACCESS != 0 {
        driver.change_key(&old, &key)?;
    }
    driver.create_key(call, &mut key)?;
    call.machine.fabric.keys[number] = key;
    if request.flags & TRANSLATION != 0 {
        call.machine.strictly(|card| card.watch_moved_region(number, &old));
    }
    let object = call.objects.get(UVERBS_OBJECT_MR, request.mr_handle)?;
    if request.flags & TRANSLATION != 0 {
        object.resources = std::mem::take(&mut call.resources);
    }
    if request.flags & PD != 0 {
        let former = std::mem::replace(&mut object.parents, vec![request.pd_handle]);
        call.objects.count_users(&former, -1);
        call.objects.count_users(&[request.pd_handle], 1);
    }
    let value = key.value(number);
    call.arguments.respond(ib_uverbs_rereg_mr_resp { lkey: value, rkey: value, driver_data: [] })
}

pub(super) fn query(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    let number = call.number(UVERBS_OBJECT_MR, call.arguments.need_handle(UVERBS_ATTR_QUERY_MR_HANDLE)?)?;
    let key = call.machine.fabric.keys[number];
    call.arguments.put(UVERBS_ATTR_QUERY_MR_RESP_LKEY, &key.value(number));
    call.arguments.put(UVERBS_ATTR_QUERY_MR_RESP_RKEY, &key.value(number));
    call.arguments.put(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, &key.length);
    call.arguments.put(UVERBS_ATTR_QUERY_MR_RESP_IOVA, &key.start);
    Ok(())
}

pub(super) fn alloc_window(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    require(
        call.model().attributes().device_cap_flags_ex & IB_UVERBS_DEVICE_MEM_WINDOW != 0,
        Errno::OPNOTSUPP,
    )?;
    let ib_uverbs_alloc_mw { pd_handle, mw_type, .. } = call.arguments.request()?;
    let pd = call.parent(UVERBS_OBJECT_PD, pd_handle)?;
    let kind = match mw_type {
        1 => KeyKind::WindowType1,
        2 => KeyKind::WindowType2,
        _ => return Err(Errno::INVAL),
    };
    let (mw_handle, rkey) = insert(call, driver, Key { kind, pd, ..Key::new_zeroed() })?;
    call.arguments.respond(ib_uverbs_alloc_mw_resp { mw_handle, rkey, driver_data: [] })
}

pub(super) fn alloc_device_memory(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let length = call.arguments.get(UVERBS_ATTR_ALLOC_DM_LENGTH);
    let (number, pages) =
        driver.alloc_device_memory(call, length, call.arguments.get(UVERBS_ATTR_ALLOC_DM_ALIGNMENT))?;
    call.keep(Arc::new(DeviceMemory { address: pages.address(), length }));
    call.keep(pages);
    let handle = call.insert(UVERBS_OBJECT_DM, number);
    call.arguments.put_created(UVERBS_ATTR_ALLOC_DM_HANDLE, handle);
    Ok(())
}

pub(super) fn register_device_memory(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    let flags = call.arguments.flags(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS, Access::all().bits())?;
    require(flags & Access::ZERO_BASED.bits() != 0, Errno::INVAL)?;
    let access = access(call, flags)?;
    let pd = call.parent(UVERBS_OBJECT_PD, call.arguments.need_handle(UVERBS_ATTR_REG_DM_MR_PD_HANDLE)?)?;
    let handle = call.arguments.need_handle(UVERBS_ATTR_REG_DM_MR_DM_HANDLE)?;
    call.parent(UVERBS_OBJECT_DM, handle)?;
    let resources = &call.objects.get(UVERBS_OBJECT_DM, handle)?.resources;
    let memory: &DeviceMemory =
        resources.iter().find_map(|resource| resource.downcast_ref()).ok_or(Errno::INVAL)?;
    let offset: u64 = call.arguments.get(UVERBS_ATTR_REG_DM_MR_OFFSET);
    let length = call.arguments.get(UVERBS_ATTR_REG_DM_MR_LENGTH);
    require(offset.checked_add(length).is_some_and(|end| end <= memory.length), Errno::INVAL)?;
    let key = Key {
        kind: KeyKind::DeviceMemory,
        pd,
        access,
        length,
        target: memory.address + offset,
        ..Key::new_zeroed()
    };
    let (handle, value) = insert(call, driver, key)?;
    call.arguments.put_created(UVERBS_ATTR_REG_DM_MR_HANDLE, handle);
    call.arguments.put(UVERBS_ATTR_REG_DM_MR_RESP_LKEY, &value);
    call.arguments.put(UVERBS_ATTR_REG_DM_MR_RESP_RKEY, &value);
    Ok(())
}

/// Any file that can be mapped shared, such as a memfd, stands in for a dma-buf.
pub(super) fn register_dma_buffer(call: &mut Call, driver: &mut dyn Driver) -> Result<()> {
    require(call.model().identity().has_dma_buffers, Errno::OPNOTSUPP)?;
    let arguments = &*call.arguments;
    let offset: u64 = arguments.get(UVERBS_ATTR_REG_DMABUF_MR_OFFSET);
    let (length, start): (u64, u64) =
        (arguments.get(UVERBS_ATTR_REG_DMABUF_MR_LENGTH), arguments.get(UVERBS_ATTR_REG_DMABUF_MR_IOVA));
    let descriptor: i32 = arguments.get(UVERBS_ATTR_REG_DMABUF_MR_FD);
    same_page_offset(offset, start)?;
    let allowed = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let allowed = allowed.bits() | IB_UVERBS_ACCESS_RELAXED_ORDERING;
    let access = access(call, arguments.flags(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, allowed)?)?;
    let pd = call.parent(UVERBS_OBJECT_PD, arguments.need_handle(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)?)?;

    // `ib_umem_dmabuf_get` in core/umem_dmabuf.c.
    require(descriptor >= 0, Errno::BADF)?;
    // SAFETY: it is not -1, and a number that is not open only makes the calls fail.
    let file = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
    let size = rustix::fs::fstat(file)?.st_size as u64;
    require(length > 0 && offset.checked_add(length).is_some_and(|end| end <= size), Errno::INVAL)?;
    let view =
        MmapOptions::new().offset(offset).len(length as usize).map_raw(&file).map_err(|_| Errno::INVAL)?;
    let key = Key {
        kind: KeyKind::DmaBuffer,
        pd,
        access,
        start,
        length,
        target: view.as_ptr() as u64,
        ..Key::new_zeroed()
    };
    call.keep(Arc::new(view));
    let (handle, value) = insert(call, driver, key)?;
    call.arguments.put_created(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, handle);
    call.arguments.put(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &value);
    call.arguments.put(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &value);
    Ok(())
}

/// `mlx5_ib_advise_mr_prefetch` and `get_prefetchable_mr` in hw/mlx5/odp.c, the one driver that has it.
pub(super) fn advise(call: &mut Call, _: &mut dyn Driver) -> Result<()> {
    require(call.model().attributes().odp_caps.general_caps & ON_DEMAND_PAGING != 0, Errno::OPNOTSUPP)?;
    let pd = call
        .objects
        .get(UVERBS_OBJECT_PD, call.arguments.need_handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE)?)?
        .number;
    let advice: u32 = call.arguments.constant(UVERBS_ATTR_ADVISE_MR_ADVICE)?;
    let waits = call.arguments.flags(UVERBS_ATTR_ADVISE_MR_FLAGS, IB_UVERBS_ADVISE_MR_FLAG_FLUSH)? != 0;
    require(advice <= IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, Errno::OPNOTSUPP)?;
    let writing = advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    for bytes in call.arguments.bytes(UVERBS_ATTR_ADVISE_MR_SGE_LIST).chunks(size_of::<ib_uverbs_sge>()) {
        let piece = ib_uverbs_sge::read_from_bytes(bytes).map_err(|_| Errno::INVAL)?;
        let paged = |key: &&Key| key.kind != KeyKind::Region || key.access.contains(Access::ON_DEMAND);
        let key = call.machine.fabric.key(piece.lkey).filter(paged).ok_or(Errno::NOENT)?;
        require(!key.is_window(), Errno::INVAL)?;
        require(key.pd == pd && (!writing || key.access.contains(Access::LOCAL_WRITE)), Errno::PERM)?;
        if waits && piece.length > 0 {
            let address = key.translate(piece.addr, piece.length.into()).ok_or(Errno::FAULT)?;
            if advice != IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
                check_mapped(pages_of(address, piece.length.into())?, writing)?;
            }
        }
    }
    Ok(())
}
