//! Memory regions, memory windows and device memory.

use std::ffi::c_int;
use std::ptr;

use ferroce_provider::nic::Nic;
use ferroce_provider::verbs::{Buffer, Dm, Dmah, Mr, Mw, Pd, QpBase};
use ferroce_provider::{Backing, Result, refuse};
use ferroce_verbs_abi::*;

use super::{Doomed, assign, install, ours, pointer, status};
use crate::context::Open;
use crate::slots::{Operations, Slot};

pub fn add<N: Nic>(operations: &mut Operations) {
    install!(operations: reg_mr reg_mr_ex reg_dmabuf_mr reg_dm_mr alloc_null_mr rereg_mr dereg_mr advise_mr);
    install!(operations: import_mr unimport_mr alloc_mw bind_mw dealloc_mw alloc_dm free_dm import_dm unimport_dm);
    install!(operations: dm_export_dmabuf_fd alloc_dmah dealloc_dmah);
    if N::ALLOCATES_BUFFERS {
        install!(operations: alloc_buf);
        operations.set(Slot::free_buf, free_buf as *const ());
    }
}

extern "C" fn reg_mr<N: Nic>(
    pd: &'static Pd<N>,
    start: u64,
    length: usize,
    iova: u64,
    access: u32,
) -> *const Mr<N> {
    pointer("reg_mr", Mr::register(pd, Backing::Address(start), length, iova, access, None))
}

extern "C" fn reg_dmabuf_mr<N: Nic>(
    pd: &'static Pd<N>,
    offset: u64,
    length: usize,
    iova: u64,
    file: c_int,
    access: u32,
) -> *const Mr<N> {
    pointer("reg_dmabuf_mr", Mr::register(pd, Backing::DmaBuf(file, offset), length, iova, access, None))
}

unsafe extern "C" fn reg_mr_ex<N: Nic>(pd: &'static Pd<N>, wanted: &ibv_mr_init_attr) -> *const Mr<N> {
    const FROM_FILE: u32 = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
    const RENAMED: u32 = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA;
    let (context, mask, start) = (pd.context(), wanted.comp_mask as u32, wanted.addr as u64);
    // SAFETY: the program names a DMA handle of this context.
    let dmah = (mask & IBV_REG_MR_MASK_DMAH != 0).then(|| unsafe { ours(wanted.dmah) }).flatten();
    let register = |backing, iova| Mr::register(pd, backing, wanted.length, iova, wanted.access as u32, dmah);
    // libibverbs has turned `IBV_REG_MR_MASK_BUF` into these.
    let known = context.only_known(
        libc::EOPNOTSUPP,
        "ibv_mr_init_attr.comp_mask",
        wanted.comp_mask,
        FROM_FILE | RENAMED | IBV_REG_MR_MASK_DMAH,
    );
    pointer(
        "reg_mr_ex",
        known.and_then(|()| match mask & !IBV_REG_MR_MASK_DMAH {
            IBV_REG_MR_MASK_ADDR => register(Backing::Address(start), start),
            RENAMED => register(Backing::Address(start), wanted.iova),
            FROM_FILE => register(Backing::DmaBuf(wanted.fd, wanted.fd_offset), wanted.iova),
            _ => Err(refuse!(
                context.device,
                libc::EINVAL,
                "ibv_reg_mr_ex needs either addr, or all of fd, fd_offset and iova."
            )),
        }),
    )
}

extern "C" fn alloc_dmah<N: Nic>(context: &'static Open<N>, wanted: &ibv_dmah_init_attr) -> *const Dmah<N> {
    pointer("alloc_dmah", Dmah::alloc(context, wanted))
}

extern "C" fn dealloc_dmah<N: Nic>(dmah: Doomed<Dmah<N>>) -> c_int {
    dmah.after("dealloc_dmah", Dmah::destroy)
}

extern "C" fn alloc_buf<N: Nic>(pd: &'static Pd<N>, bytes: usize, answer: &mut *const Buffer) -> u64 {
    let buffer = Buffer::alloc(pd, bytes).inspect(|&buffer| *answer = buffer);
    pointer("alloc_buf", buffer);
    buffer.map_or(0, Buffer::address)
}

extern "C" fn free_buf(buffer: Doomed<Buffer>) {
    buffer.after("free_buf", |_| Ok(()));
}

extern "C" fn reg_dm_mr<N: Nic>(
    pd: &'static Pd<N>,
    memory: &Dm<N>,
    offset: u64,
    length: usize,
    access: u32,
) -> *const Mr<N> {
    pointer("reg_dm_mr", Mr::register_device_memory(pd, memory, offset, length, access))
}

extern "C" fn alloc_null_mr<N: Nic>(pd: &'static Pd<N>) -> *const Mr<N> {
    pointer("alloc_null_mr", Mr::null(pd))
}

extern "C" fn rereg_mr<N: Nic>(
    mr: &Mr<N>,
    flags: u32,
    pd: Option<&Pd<N>>,
    start: u64,
    length: usize,
    access: u32,
) -> c_int {
    status("rereg_mr", mr.reregister(flags, pd, start, length, access))
}

extern "C" fn dereg_mr<N: Nic>(mr: Doomed<Mr<N>>) -> c_int {
    mr.after("dereg_mr", Mr::destroy)
}

unsafe extern "C" fn advise_mr<N: Nic>(
    pd: &Pd<N>,
    advice: u32,
    flags: u32,
    ranges: *const ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: the program passes that many.
    let ranges = unsafe { &*c_array(ranges, count as usize) };
    status("advise_mr", pd.advise(advice, flags, ranges))
}

extern "C" fn import_mr<N: Nic>(pd: &'static Pd<N>, handle: u32) -> *const Mr<N> {
    pointer("import_mr", Mr::import(pd, handle))
}

extern "C" fn unimport_mr<N: Nic>(mr: Doomed<Mr<N>>) {
    mr.after("unimport_mr", |_| Ok(()));
}

extern "C" fn alloc_mw<N: Nic>(pd: &'static Pd<N>, kind: ibv_mw_type) -> *const Mw<N> {
    pointer("alloc_mw", Mw::alloc(pd, kind))
}

unsafe extern "C" fn bind_mw<N: Nic>(qp: &QpBase<N>, window: &Mw<N>, bind: &ibv_mw_bind) -> c_int {
    let only_opened =
        || refuse!(qp.context.device, libc::EINVAL, "a QP that was only opened has no send queue.");
    // SAFETY: the program names a region of this context.
    status(
        "bind_mw",
        qp.with_queues().ok_or_else(only_opened).and_then(|qp| unsafe { qp.bind_window(window, bind) }),
    )
}

extern "C" fn dealloc_mw<N: Nic>(mw: Doomed<Mw<N>>) -> c_int {
    mw.after("dealloc_mw", Mw::destroy)
}

fn with_copying<N: Nic>(verb: &'static str, memory: Result<&Dm<N>>) -> *const Dm<N> {
    pointer(
        verb,
        memory.inspect(|memory| {
            let public = memory.public.get();
            assign!(public: memcpy_to_dm = memcpy_to_dm::<N>, memcpy_from_dm = memcpy_from_dm::<N>,);
        }),
    )
}

extern "C" fn alloc_dm<N: Nic>(context: &'static Open<N>, wanted: &ibv_alloc_dm_attr) -> *const Dm<N> {
    with_copying("alloc_dm", Dm::alloc(context, wanted))
}

extern "C" fn import_dm<N: Nic>(context: &'static Open<N>, handle: u32) -> *const Dm<N> {
    with_copying("import_dm", Dm::import(context, handle))
}

extern "C" fn dm_export_dmabuf_fd<N: Nic>(memory: &Dm<N>) -> c_int {
    let file = memory.export();
    status("dm_export_dmabuf_fd", file.map(drop));
    file.unwrap_or(-1)
}

extern "C" fn free_dm<N: Nic>(memory: Doomed<Dm<N>>) -> c_int {
    memory.after("free_dm", Dm::destroy)
}

extern "C" fn unimport_dm<N: Nic>(memory: Doomed<Dm<N>>) {
    memory.after("unimport_dm", |_| Ok(()));
}

unsafe extern "C" fn memcpy_to_dm<N: Nic>(
    memory: &Dm<N>,
    offset: u64,
    from: *const u8,
    length: usize,
) -> c_int {
    // SAFETY: the program passes that many bytes.
    status("memcpy_to_dm", memory.write(offset, unsafe { &*c_array(from, length) }))
}

unsafe extern "C" fn memcpy_from_dm<N: Nic>(
    to: *mut u8,
    memory: &Dm<N>,
    offset: u64,
    length: usize,
) -> c_int {
    // SAFETY: the program passes room for that many bytes.
    status("memcpy_from_dm", memory.read(offset, unsafe { &mut *c_array(to, length) }))
}

/// An array of the program's, which may be NULL when it is empty.
#[inline(always)]
pub(super) fn c_array<T>(first: *const T, count: usize) -> *mut [T] {
    let (first, count) = if first.is_null() { (ptr::dangling(), 0) } else { (first, count) };
    ptr::slice_from_raw_parts_mut(first.cast_mut(), count)
}
