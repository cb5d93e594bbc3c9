//! Memory regions of every kind.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::region::{Place, reach_buffer};
use super::{Feature, present, row};

pub(super) const ROWS: &[Feature] = &[
    row("`ibv_reg_mr_iova2`", renamed),
    row("`ibv_reg_mr_ex`", extended),
    row("`ibv_rereg_mr`", registered_anew),
    row("Relaxed ordering", relaxed),
    row("`ibv_alloc_null_mr`", null),
    row("On-demand paging, with `ibv_advise_mr`", on_demand)
        .offered_if(|device| device.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT) != 0),
    row("Implicit on-demand paging", implicit)
        .offered_if(|device| device.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT_IMPLICIT) != 0),
    row("Device memory", device_memory).offered_if(|device| device.max_dm_size > 0),
    row("`ibv_reg_dmabuf_mr`", dma_buffer),
    row("`ibv_reg_mr_ex` of a dma-buf", extended_dma_buffer),
];

/// An address at which the process has nothing.
const IOVA: u64 = 0x5_0000_0000_0000;
/// Where a dma-buf's region starts in it.
const FILE_OFFSET: u64 = 0x1_0000;
/// `IBV_ADVISE_MR_FLAG_FLUSH`: the call returns once the pages are there.
const WAIT_FOR_PAGES: u32 = 1;

/// Takes over what a verb that registers has just returned.
///
/// # Safety
/// `raw` is null or a new region of `pd`, whose memory outlives the result.
unsafe fn region(pd: &Pd, raw: *mut ibv_mr) -> io::Result<Handle<ibv_mr>> {
    // SAFETY: the caller's promise.
    unsafe { Handle::adopt(raw, library()?.ibv_dereg_mr, || vec![pd.keep()]) }
}

/// `ibv_reg_mr_iova2`, which verbs.h also calls for the optional rights.
fn register_as(fixture: &Fixture, buffer: &Buffer, iova: u64, access: u32) -> io::Result<()> {
    let (register, start) = (present(library()?.ibv_reg_mr_iova2)?, buffer.at(0, BUFFER_BYTES).cast());
    // SAFETY: the buffer is borrowed for longer.
    let region =
        unsafe { region(&fixture.pd, register(fixture.pd.raw(), start, BUFFER_BYTES, iova, access))? };
    reach_buffer(&fixture.connect()?, &region, iova, buffer)
}

fn renamed(fixture: &Fixture) -> io::Result<()> {
    [IOVA, 0]
        .into_iter()
        .try_for_each(|iova| register_as(fixture, &Buffer::new(BUFFER_BYTES)?, iova, ALL_ACCESS))
}

fn relaxed(fixture: &Fixture) -> io::Result<()> {
    let buffer = Buffer::new(BUFFER_BYTES)?;
    register_as(fixture, &buffer, buffer.at(0, 0) as u64, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING)
}

/// # Safety
/// The memory that `wanted` names outlives the result.
unsafe fn register_extended(
    fixture: &Fixture,
    mask: u32,
    wanted: ibv_mr_init_attr,
) -> io::Result<Handle<ibv_mr>> {
    let register = present(library()?.ibv_reg_mr_ex)?;
    let mut wanted = ibv_mr_init_attr {
        length: BUFFER_BYTES,
        access: ALL_ACCESS as i32,
        comp_mask: mask.into(),
        ..wanted
    };
    // SAFETY: the caller's promise.
    unsafe { region(&fixture.pd, register(fixture.pd.raw(), &mut wanted)) }
}

fn extended(fixture: &Fixture) -> io::Result<()> {
    let buffer = Buffer::new(BUFFER_BYTES)?;
    let wanted =
        ibv_mr_init_attr { addr: buffer.at(0, BUFFER_BYTES).cast(), iova: IOVA, ..Default::default() };
    for (mask, address) in [(0, wanted.addr as u64), (IBV_REG_MR_MASK_IOVA, IOVA)] {
        // SAFETY: the buffer lives longer.
        let region = unsafe { register_extended(fixture, IBV_REG_MR_MASK_ADDR | mask, wanted)? };
        reach_buffer(&fixture.connect()?, &region, address, &buffer)?;
    }
    Ok(())
}

fn registered_anew(fixture: &Fixture) -> io::Result<()> {
    let (other_pd, second) = (fixture.context.alloc_pd()?, Buffer::new(BUFFER_BYTES)?);
    let first = fixture.pd.register_new(BUFFER_BYTES, ALL_ACCESS)?;
    let (reregister, address) = (library()?.ibv_rereg_mr, second.at(0, BUFFER_BYTES));
    // SAFETY: the second buffer and the other PD outlive the region. A failure leaves its cause in errno.
    let change = |flags, access| match unsafe {
        reregister(first.raw(), flags, other_pd.raw(), address.cast(), BUFFER_BYTES, access)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    // Not every driver can change the pages, so the PD comes first.
    change(IBV_REREG_MR_CHANGE_PD, 0)?;
    let connection = fixture.connect_in(&other_pd, &fixture.spec(IBV_QPT_RC))?;
    reach_buffer(&connection, &first.handle, first.remote(0).address, &first)?;
    match change(IBV_REREG_MR_CHANGE_TRANSLATION, 0) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            return Err(io::Error::other("not the pages"));
        }
        outcome => outcome?,
    }
    reach_buffer(&connection, &first.handle, address as u64, &second)?;
    change(IBV_REREG_MR_CHANGE_ACCESS, IBV_ACCESS_LOCAL_WRITE)?;
    connection.expect_no_access(Remote { address: address as u64, rkey: first.rkey() })
}

fn null(fixture: &Fixture) -> io::Result<()> {
    // SAFETY: it has no memory.
    let region =
        unsafe { region(&fixture.pd, present(fixture.context.extended().alloc_null_mr)?(fixture.pd.raw()))? };
    let (connection, lkey) = (fixture.connect()?, Place::new(&region, 0).lkey);
    for length in [SHORT, LONG] {
        let before = fresh(length);
        connection.target.write(0, &before);
        connection.send(
            Op::Send,
            &connection.load(length).1,
            &[connection.target.sge(0, length).with_key(lkey)],
        )?;
        assert!(connection.target.read(0, length) == before, "it discards what it receives");
        connection.perform(
            Op::Write(connection.target.remote(0)),
            &[connection.source.sge(0, length).with_key(lkey)],
        )?;
        assert!(connection.target.read(0, length) == vec![0; length], "it reads as zeros");
    }
    Ok(())
}

/// Uses pages that have not been touched, and then others that were prefetched.
fn page_in(fixture: &Fixture, region: &Handle<ibv_mr>, buffer: &Buffer) -> io::Result<()> {
    let (connection, advise) = (fixture.connect()?, present(fixture.context.extended().advise_mr)?);
    reach_buffer(&connection, region, buffer.at(0, BUFFER_BYTES) as u64, buffer)?;
    let later = Place::new(region, buffer.at(BUFFER_BYTES, BUFFER_BYTES) as u64);
    let (advice, flags) = (IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE, WAIT_FOR_PAGES);
    // SAFETY: a live PD, and one range.
    check(unsafe { advise(fixture.pd.raw(), advice, flags, &mut later.raw_sge(BUFFER_BYTES), 1) })?;
    later.reach(&connection, &|length| buffer.read(BUFFER_BYTES, length))
}

fn on_demand(fixture: &Fixture) -> io::Result<()> {
    let memory = fixture.pd.register_new(2 * BUFFER_BYTES, ALL_ACCESS | IBV_ACCESS_ON_DEMAND)?;
    page_in(fixture, &memory.handle, &memory)
}

fn implicit(fixture: &Fixture) -> io::Result<()> {
    let (register, access) = (library()?.ibv_reg_mr, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
    // SAFETY: it holds no pages.
    let region = unsafe { region(&fixture.pd, register(fixture.pd.raw(), null_mut(), usize::MAX, access))? };
    page_in(fixture, &region, &Buffer::new(2 * BUFFER_BYTES)?)
}

/// Some of the NIC's own memory.
pub struct DeviceMemory(pub Handle<ibv_dm>);

impl DeviceMemory {
    pub fn alloc(context: &Context, length: usize) -> io::Result<Self> {
        let (alloc, free) = (present(context.extended().alloc_dm)?, present(context.extended().free_dm)?);
        let mut wanted = ibv_alloc_dm_attr { length, ..Default::default() };
        // SAFETY: a constructor and its destructor.
        unsafe { Handle::adopt(alloc(context.raw(), &mut wanted), free, || vec![context.keep()]).map(Self) }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let raw = self.0.raw();
        // SAFETY: live memory, and that many bytes.
        let copied = unsafe {
            (*raw).memcpy_to_dm.expect("a function")(raw, offset, bytes.as_ptr().cast(), bytes.len())
        };
        check(copied).expect("a copy");
    }

    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let (raw, mut bytes) = (self.0.raw(), vec![0u8; length]);
        // SAFETY: live memory, and room for that many bytes.
        let copied = unsafe {
            (*raw).memcpy_from_dm.expect("a function")(bytes.as_mut_ptr().cast(), raw, offset, length)
        };
        check(copied).map(|()| bytes).expect("a copy")
    }
}

fn device_memory(fixture: &Fixture) -> io::Result<()> {
    const OFFSET: u64 = 256;
    let memory = DeviceMemory::alloc(&fixture.context, 2 * BUFFER_BYTES)?;
    let (register, access) =
        (present(fixture.context.extended().reg_dm_mr)?, ALL_ACCESS | IBV_ACCESS_ZERO_BASED);
    // SAFETY: the memory lives longer.
    let region = unsafe {
        region(&fixture.pd, register(fixture.pd.raw(), memory.0.raw(), OFFSET, BUFFER_BYTES, access))?
    };
    let (connection, place, bytes) = (fixture.connect()?, Place::new(&region, 0), fresh(LONG));
    memory.write(OFFSET, &bytes);
    // SAFETY: only the NIC reads the source of a write that is not inline.
    let source = [unsafe { Sge::from_raw(place.raw_sge(LONG)) }];
    connection.perform(Op::Write(connection.target.remote(0)), &source)?;
    assert!(connection.target.read(0, LONG) == bytes);
    place.reach(&connection, &|length| memory.read(OFFSET, length))
}

/// A memfd, which the emulator takes for a dma-buf.
pub fn memory_file(length: u64) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"buffer".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "{}", io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(length).map(|()| file)
}

/// Moves data through a region of a memfd.
fn through_file(
    fixture: &Fixture,
    register: impl FnOnce(i32) -> io::Result<Handle<ibv_mr>>,
) -> io::Result<()> {
    let file = memory_file(FILE_OFFSET + BUFFER_BYTES as u64)?;
    let region = register(file.as_raw_fd())?;
    Place::new(&region, IOVA).reach(&fixture.connect()?, &|length| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, FILE_OFFSET).map(|()| bytes).expect("the file")
    })
}

fn dma_buffer(fixture: &Fixture) -> io::Result<()> {
    let register = present(library()?.ibv_reg_dmabuf_mr)?;
    // SAFETY: the region keeps the file's pages.
    through_file(fixture, |fd| unsafe {
        region(&fixture.pd, register(fixture.pd.raw(), FILE_OFFSET, BUFFER_BYTES, IOVA, fd, ALL_ACCESS))
    })
}

fn extended_dma_buffer(fixture: &Fixture) -> io::Result<()> {
    let mask = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
    let wanted = ibv_mr_init_attr { fd_offset: FILE_OFFSET, iova: IOVA, ..Default::default() };
    // SAFETY: the region keeps the file's pages.
    through_file(fixture, |fd| unsafe { register_extended(fixture, mask, ibv_mr_init_attr { fd, ..wanted }) })
}
