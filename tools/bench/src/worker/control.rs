//! The control path: the time, system calls and memory that making objects takes.

use super::Worker;
use super::rounds::answer;
use crate::protocol::{Command, Control, Footprint, Object, Reply};
use anyhow::{Context as _, Result};
use ferroce_emulator::probe::Marker;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use memmap2::{Mmap, MmapOptions};
use std::fs::File;
use std::io::Read;
use std::time::Instant;

/// Serves the rounds of one operation. Each undoes what it makes.
pub fn serve(worker: &Worker, operation: Control) -> Result<Reply> {
    let context = worker.open()?;
    let device =
        devices()?.into_iter().find(|device| device.name() == context.name()).context("no device")?;
    let (pd, path, buffer) = (context.alloc_pd()?, context.local_path(1)?, Buffer::new(1 << 16)?);
    let spec = QpSpec::new(IBV_QPT_RC, &context.create_cq(256, None)?);
    // As in any program with a connection open, this is not the context's first QP.
    let _first = pd.create_qp(&spec)?;
    let _mappings = scattered_mappings()?;
    let once = || match operation {
        Control::OpenDevice => device.open()?.destroy(),
        Control::QpLife => {
            let qp = pd.create_qp(&spec)?;
            qp.connect(&path, qp.number())?;
            qp.handle.destroy()
        }
        Control::RegisterMr => pd.register(&buffer, ALL_ACCESS)?.handle.destroy(),
        Control::CreateAh => pd.create_ah(&path.address)?.destroy(),
    };
    once().map_err(|error| super::Lacks(error.to_string()))?;
    answer(|command| {
        if let Command::Round(count) = command {
            let time = |_| {
                let start = Instant::now();
                once().map(|()| start.elapsed().as_nanos() as f64)
            };
            return Ok((0..count).map(time).collect::<Result<_, _>>()?);
        }
        let mark_calls = |on| worker.null_nic.iter().for_each(|nic| nic.mark_calls(on));
        mark_calls(true);
        Marker::Start.emit();
        let outcome = once();
        Marker::End.emit();
        mark_calls(false);
        Ok(outcome.map(|()| Vec::new())?)
    })
}

/// A random number of mappings that Linux does not merge. When a node of its tree of mappings happens to be full, each
/// `mmap` splits the node and each `munmap` joins it again, which takes microseconds.
fn scattered_mappings() -> Result<Vec<Mmap>> {
    let (file, count) = (File::open(std::env::current_exe()?)?, fastrand::usize(..32));
    // SAFETY: they are never read.
    Ok((0..count).map(|_| unsafe { MmapOptions::new().len(1).map(&file) }).collect::<Result<_, _>>()?)
}

/// Private writable memory in use: all that is mapped, less what the allocator holds free.
fn memory_in_use() -> Result<f64> {
    // The heap must not grow between the two readings.
    let (mut file, mut text) = (File::open("/proc/self/status")?, [0; 8192]);
    let length = file.read(&mut text)?;
    // SAFETY: mallinfo has no preconditions. It counts up to 4 GiB; mallinfo2 would need glibc 2.33.
    let free = unsafe { libc::mallinfo() }.fordblks.cast_unsigned();
    let status = String::from_utf8_lossy(&text[..length]);
    let field = status.lines().find_map(|line| line.strip_prefix("VmData:")?.trim().strip_suffix(" kB"));
    Ok(field.context("no VmData")?.parse::<f64>()? * 1024.0 - free as f64)
}

/// The memory that the provider holds when there are `objects`.
#[derive(Clone, Copy)]
struct Level {
    objects: usize,
    pinned: f64,
    other: f64,
}

/// A provider may map the rings of many objects at once, and leave them untouched until it needs them. Among this
/// many objects in a row there is one at which it has used all that it mapped.
const SLAB: usize = 64;

/// Makes `count` objects, and says what each cost.
pub fn populate(worker: &Worker, object: Object, count: usize) -> Result<Reply> {
    let context = worker.open()?;
    let (pd, path) = (context.alloc_pd()?, context.local_path(1)?);
    let mut spec = QpSpec::new(IBV_QPT_RC, &context.create_cq(256, None)?);
    match object {
        Object::Cq(entries) => footprint(worker, count, || {
            // SAFETY: the context outlives what `footprint` makes.
            unsafe { context.create_cq(entries as _, None)?.into_bare() }.context("the CQ is shared")
        }),
        Object::Qp(requests, sges) => {
            let cap = &mut spec.cap;
            (cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge) =
                (requests, requests, sges, sges);
            footprint(worker, count, || {
                // SAFETY: the domain and the CQ outlive what `footprint` makes.
                unsafe { pd.loopback_qp(&spec, &path)?.handle.into_bare() }.context("the QP is shared")
            })
        }
    }
}

/// Takes the difference of two levels, so that what a provider sets up once is not in it.
fn footprint<T>(worker: &Worker, count: usize, make: impl Fn() -> Result<T>) -> Result<Reply> {
    let nic = worker.null_nic.as_ref();
    let lowest_level = |kept: &mut Vec<T>| {
        let mut lowest = Level { objects: 0, pinned: 0.0, other: f64::INFINITY };
        for _ in 0..SLAB {
            kept.push(make()?);
            let (pinned, emulator) =
                nic.map_or((0.0, 0.0), |nic| (nic.pinned_bytes() as f64, nic.heap_bytes() as f64));
            let other = memory_in_use()? - pinned - emulator;
            if other < lowest.other {
                lowest = Level { objects: kept.len(), pinned, other };
            }
        }
        anyhow::Ok(lowest)
    };
    let mut kept = Vec::with_capacity(count + 2 * SLAB);
    let (first, start) = (lowest_level(&mut kept)?, Instant::now());
    (0..count).try_for_each(|_| make().map(|object| kept.push(object)))?;
    let (making, last) = (start.elapsed(), lowest_level(&mut kept)?);
    let start = Instant::now();
    kept.drain(..count);
    let objects = (last.objects - first.objects) as f64;
    Ok(Reply::Footprint(Footprint {
        ns: (making + start.elapsed()).as_nanos() as f64 / count as f64,
        pinned_bytes: (last.pinned - first.pinned) / objects,
        other_bytes: (last.other - first.other) / objects,
    }))
}
