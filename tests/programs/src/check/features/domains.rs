//! Thread and parent domains, and objects that another context made.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::Mutex;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::memory::DeviceMemory;
use super::region::reach_buffer;
use super::{Feature, present, row};

pub const ROWS: &[Feature] = &[
    row("Thread and parent domains", thread_domain),
    row("A parent domain's allocator", allocator),
    row("Import of device, PD and MR", import),
    row("Import of device memory", import_device_memory),
];

/// Moves data with a CQ, an SRQ, QPs and regions that are all made in `parent`.
fn work_in(fixture: &Fixture, parent: &Pd) -> io::Result<()> {
    let spec = CqSpec { entries: 16, parent_domain: Some(parent.clone()), ..Default::default() };
    let (cq, srq) = (fixture.context.create_cq_ex(&spec)?, parent.create_srq(4, 1)?);
    fixture.connect_in(parent, &QpSpec::new(IBV_QPT_RC, &cq))?.exchange()?;
    let connection =
        fixture.connect_in(parent, &QpSpec { srq: Some(srq.clone()), ..QpSpec::new(IBV_QPT_RC, &cq) })?;
    let (bytes, source) = connection.load(LONG);
    srq.post_recv(&mut RecvWr::new(0, &[connection.target.sge(0, BUFFER_BYTES)]))?;
    connection.requester.post_send(&mut SendWr::new(1, Op::Send, &source))?;
    connection.successes(2)?;
    assert!(connection.target.read(0, LONG) == bytes);
    Ok(())
}

fn thread_domain(fixture: &Fixture) -> io::Result<()> {
    // SAFETY: only this thread uses the queues.
    let thread = unsafe { fixture.context.alloc_td()? };
    let parent = fixture.pd.parent_domain(Some(&thread))?;
    work_in(fixture, &parent)?;
    parent.destroy()?;
    thread.destroy()
}

/// What an allocator has given out.
#[derive(Default)]
struct Arena {
    lent: Vec<Buffer>,
    /// How many buffers came back with something in them.
    used: usize,
}

extern "C" fn lend(_: *mut ibv_pd, arena: *mut c_void, size: usize, alignment: usize, _: u64) -> *mut c_void {
    let buffer = Buffer::new(size).expect("memory");
    let start = buffer.at(0, size);
    assert!(start.addr().is_multiple_of(alignment));
    // SAFETY: this is the domain's `pd_context`.
    unsafe { &*arena.cast::<Mutex<Arena>>() }.lock().expect("the arena").lent.push(buffer);
    start.cast()
}

extern "C" fn take_back(_: *mut ibv_pd, arena: *mut c_void, start: *mut c_void, _: u64) {
    // SAFETY: this is the domain's `pd_context`.
    let mut arena = unsafe { &*arena.cast::<Mutex<Arena>>() }.lock().expect("the arena");
    let index = arena.lent.iter().position(|buffer| buffer.at(0, 0) == start.cast()).expect("a lent buffer");
    let buffer = arena.lent.swap_remove(index);
    arena.used += usize::from(buffer.read(0, buffer.size()).iter().any(|&byte| byte != 0));
}

fn allocator(fixture: &Fixture) -> io::Result<()> {
    let arena = Mutex::new(Arena::default());
    let mut wanted = ibv_parent_domain_init_attr {
        pd: fixture.pd.raw(),
        comp_mask: IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
        alloc: Some(lend),
        free: Some(take_back),
        pd_context: (&raw const arena).cast_mut().cast(),
        ..Default::default()
    };
    let (alloc, dealloc) =
        (present(fixture.context.extended().alloc_parent_domain)?, library()?.ibv_dealloc_pd);
    // SAFETY: a constructor and its destructor. The arena lives longer.
    let parent = unsafe { Handle::adopt(alloc(fixture.context.raw(), &mut wanted), dealloc, Vec::new)? };
    work_in(fixture, &parent)?;
    parent.destroy()?;
    let Arena { lent, used } = arena.into_inner().expect("the arena");
    assert!(lent.is_empty(), "{lent:?} did not come back");
    if used == 0 { Err(io::Error::other("never called")) } else { Ok(()) }
}

/// Imports an object by the handle of `$original`. Dropping the result unimports it.
macro_rules! imported {
    ($import:ident, $unimport:ident, $type:ty, $owner:expr, $original:expr) => {{
        unsafe extern "C" fn unimport(object: *mut $type) -> c_int {
            let function = library().ok().and_then(|verbs| verbs.$unimport).expect("it came with the import");
            // SAFETY: the object's last handle is being dropped.
            unsafe { function(object) };
            0
        }
        let import = present(library()?.$import)?;
        // SAFETY: live objects, and a constructor with its destructor.
        unsafe {
            Handle::adopt(import($owner.raw(), (*$original.raw()).handle), unimport, || vec![$owner.keep()])
        }
    }};
}

fn import_device(fixture: &Fixture) -> io::Result<Context> {
    let (import, close) = (present(library()?.ibv_import_device)?, library()?.ibv_close_device);
    // SAFETY: a constructor, which takes the new descriptor, and its destructor.
    unsafe { Handle::adopt(import(libc::dup((*fixture.context.raw()).cmd_fd)), close, Vec::new) }
}

/// QPs of the second context reach a region of the first, which is still there after the second has gone.
fn import(fixture: &Fixture) -> io::Result<()> {
    let original = fixture.pd.register_new(BUFFER_BYTES, ALL_ACCESS)?;
    let address = original.remote(0).address;
    {
        let context = import_device(fixture)?;
        let pd = imported!(ibv_import_pd, ibv_unimport_pd, ibv_pd, context, fixture.pd)?;
        let region = imported!(ibv_import_mr, ibv_unimport_mr, ibv_mr, pd, original)?;
        let connection = fixture.connect_in(&pd, &QpSpec::new(IBV_QPT_RC, &context.create_cq(16, None)?))?;
        reach_buffer(&connection, &region, address, &original)?;
    }
    reach_buffer(&fixture.connect()?, &original.handle, address, &original)
}

fn import_device_memory(fixture: &Fixture) -> io::Result<()> {
    let (original, context) = (DeviceMemory::alloc(&fixture.context, BUFFER_BYTES)?, import_device(fixture)?);
    let copy = DeviceMemory(imported!(ibv_import_dm, ibv_unimport_dm, ibv_dm, context, original.0)?);
    for (writer, reader) in [(&original, &copy), (&copy, &original)] {
        let bytes = fresh(LONG);
        writer.write(64, &bytes);
        assert!(reader.read(64, LONG) == bytes);
    }
    Ok(())
}
